from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="scheduler-steps-per-process",
    title="the learning-rate schedule advances once for each process",
    topic=Topic.TRAINING_LOOP,
    symptom=Verdict.MISMATCH,
    cause="A scheduler that went through accelerator.prepare advances once for each process at every call. That fits "
    "only a schedule whose length was counted in batches of the unsharded loader.",
    trigger="A prepared scheduler whose length is a number of updates or epochs.",
    advice="Leave the scheduler out of prepare, or pass step_scheduler_with_optimizer=False to Accelerator, or "
    "multiply its lengths by the number of processes.",
    links=("https://github.com/huggingface/accelerate/issues/2142",),
)
