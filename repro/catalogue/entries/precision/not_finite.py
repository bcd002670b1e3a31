from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="not-finite",
    title="gradients or weights are NaN or infinite",
    topic=Topic.PRECISION,
    symptom=Verdict.MISMATCH,
    cause="One rank's NaN reaches all of them through the all-reduce, and the optimizer writes it into the weights.",
    trigger="Often a mean over no items, such as a batch whose labels are all ignored, or float16 without a gradient "
    "scaler.",
    advice="Find the first such value with torch.autograd.set_detect_anomaly(True). Guard divisions by a count, and "
    "use a GradScaler with float16.",
)
