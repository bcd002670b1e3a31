from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="parameters-outside-ddp",
    title="the optimizer trains parameters that DDP does not hold",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="Nothing averages the gradients of a parameter outside every wrapper, so each rank trains its own copy.",
    trigger="Parameters in a loss or a head, a layer added after wrapping, a plain Python list of layers, or a model "
    "that was never wrapped.",
    advice="Make them part of the module before it is wrapped, or wrap their module in a DDP of its own.",
    links=("https://github.com/KevinMusgrave/pytorch-metric-learning/issues/710",),
)
