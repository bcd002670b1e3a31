from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="gradients-not-zeroed",
    title="gradients pile up from step to step",
    topic=Topic.TRAINING_LOOP,
    symptom=Verdict.MISMATCH,
    cause="backward adds to the gradient that is there, so each step applies all the earlier ones again.",
    trigger="No zero_grad between optimizer steps, or one that misses some of the parameters.",
    advice="Call zero_grad() on each optimizer after its step.",
)
