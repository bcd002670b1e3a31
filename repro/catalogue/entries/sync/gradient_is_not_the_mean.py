from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="gradient-is-not-the-mean",
    title="the optimizer gets another gradient than the mean of the ranks' own",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="Between the backward and the step, a gradient is lost, counted twice or added to another layer's.",
    trigger="Seen where ranks run different layers under a sharding strategy, where a pipeline scales accumulated "
    "gradients again, and where gradients are reset in the middle of a step, or never.",
    advice="Check again with one feature switched off at a time: accumulation, a branch that depends on the rank, the "
    "pipeline's schedule. The one that removes the difference has the fault.",
)
