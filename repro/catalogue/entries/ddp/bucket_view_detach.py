from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="bucket-view-detach",
    title="detach_() fails on gradients that are views of DDP's buckets",
    topic=Topic.DDP,
    symptom=Verdict.CRASH,
    cause="With gradient_as_bucket_view, each gradient is a view of a bucket, and a view cannot be detached in place.",
    trigger="gradient_as_bucket_view=True, and a hand-written or old zero_grad that calls grad.detach_().",
    advice="Drop the detach_(), or call optimizer.zero_grad().",
    links=("https://github.com/pytorch/pytorch/pull/43557",),
    signatures=(r"Can't detach views in-place.*gradient_as_bucket_view",),
)
