from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="short-accumulation-window",
    title="a short accumulation window is divided by the full count",
    topic=Topic.TRAINING_LOOP,
    symptom=Verdict.MISMATCH,
    cause="Each micro-batch's mean is divided by the usual number of micro-batches, so a step that has fewer comes out "
    "too small.",
    trigger="An epoch that is not a whole number of accumulation windows.",
    advice="Divide by the number of micro-batches that the window really has, or make the epoch a whole number of "
    "windows.",
    links=("https://github.com/Lightning-AI/pytorch-lightning/issues/19987",),
)
