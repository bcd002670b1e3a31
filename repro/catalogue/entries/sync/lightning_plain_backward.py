from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="lightning-plain-backward",
    title="loss.backward() in Lightning's manual optimization never syncs",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="In manual optimization the backward runs inside DDP's forward, and only manual_backward prepares the "
    "all-reduce for it.",
    trigger="automatic_optimization=False, and loss.backward() in training_step.",
    advice="Call self.manual_backward(loss).",
    links=("https://github.com/Lightning-AI/pytorch-lightning/issues/9237",),
)
