from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="parameter-cut-off",
    title="a layer that shapes the loss never gets a gradient",
    topic=Topic.TRAINING_LOOP,
    symptom=Verdict.MISMATCH,
    cause="The layer's output reaches the loss, but not through the autograd graph, so the optimizer never trains it. "
    "find_unused_parameters=True hides the crash that would show it.",
    trigger="detach(), .data or no_grad between a trainable layer and the loss.",
    advice="Remove the detach or the no_grad. If the layer is meant to stay as it is, freeze it with "
    "requires_grad_(False) before wrapping.",
)
