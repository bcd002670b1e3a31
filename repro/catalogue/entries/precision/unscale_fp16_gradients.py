from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="unscale-fp16-gradients",
    title="GradScaler meets trainable float16 parameters",
    topic=Topic.PRECISION,
    symptom=Verdict.CRASH,
    cause="The scaler refuses to unscale float16 gradients, since the small values that it protects would underflow "
    "again.",
    trigger="A model loaded in float16, or after model.half(), is trained with fp16 mixed precision.",
    advice="Keep the trainable parameters in float32 and let autocast choose the precision; frozen ones may stay in "
    "float16. Or train in bfloat16 without a scaler.",
    links=("https://github.com/huggingface/diffusers/issues/6442",),
    signatures=(r"Attempting to unscale FP16 gradients",),
)
