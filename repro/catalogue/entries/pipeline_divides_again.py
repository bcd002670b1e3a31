from ...core.outcome import Verdict
from ..entry import Affected, Bug, Subject

BUG = Bug(
    id="pipeline-divides-again",
    title="a pipeline divides accumulated or tied gradients again",
    symptom=Verdict.MISMATCH,
    topic=Subject.PIPELINES,
    cause="At the end of its step, each stage divides all of .grad by the number of micro-batches. That includes what an "
    "earlier step() left there, or another stage that shares the weight.",
    trigger="Several calls of schedule.step() for one optimizer step, or a weight that two stages of one rank share.",
    advice="Build the schedule with scale_grads=False, and divide the loss by the number of micro-batches.",
    affected=(Affected("torch", ">=2.7"),),
)
