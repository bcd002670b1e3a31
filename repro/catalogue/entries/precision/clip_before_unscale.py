from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="clip-before-unscale",
    title="gradients are clipped while they are still scaled",
    topic=Topic.PRECISION,
    symptom=Verdict.MISMATCH,
    cause="The limit is applied to gradients that are multiplied by the loss scale. The scaler then divides them, and "
    "next to nothing is left.",
    trigger="clip_grad_norm_ or clip_grad_value_ between a scaled backward and scaler.step.",
    advice="Call scaler.unscale_(optimizer) before clipping.",
    links=("https://github.com/pytorch/examples/issues/1196",),
)
