from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="gradients-without-backward",
    title="gradients from torch.autograd.grad are never synced",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="DDP's hooks fire only when a backward accumulates into .grad. Gradients that are computed with "
    "torch.autograd.grad and assigned stay on their rank.",
    trigger="Setting .grad by hand from torch.autograd.grad, as in meta-learning or gradient surgery.",
    advice="Call backward() on the loss, or all-reduce the gradients and divide them by the world size before the "
    "step.",
)
