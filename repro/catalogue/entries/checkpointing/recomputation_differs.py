from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="recomputation-differs",
    title="a checkpointed block computes other values in the backward",
    topic=Topic.CHECKPOINTING,
    symptom=Verdict.MISMATCH,
    cause="A checkpoint runs its block again and differentiates that second run. If it differs from the first, the "
    "gradient belongs to another loss than the one that was computed.",
    trigger="preserve_rng_state=False with dropout; random numbers from a generator that the checkpoint does not "
    "restore; a buffer, counter, flag or loop variable that changes between the forward and the backward.",
    advice="Make the checkpointed block repeatable. Keep preserve_rng_state=True, or restore the random state in a "
    "checkpoint of your own. Draw other random numbers outside the block and pass them in, like any flag or loop "
    "variable. Update its state, and switch between train() and eval(), only after the backward.",
    links=("https://github.com/allenai/OLMo-core/pull/828",),
)
