from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="scaler-with-bfloat16",
    title="GradScaler meets trainable bfloat16 parameters",
    topic=Topic.PRECISION,
    symptom=Verdict.CRASH,
    cause="The scaler's CUDA kernel has no bfloat16 version. bfloat16 has the range of float32, and needs no loss "
    "scale.",
    trigger="A model loaded in bfloat16 is trained with fp16 mixed precision, or with a scaler left on.",
    advice="Train with bf16 and no scaler: GradScaler(enabled=False). On a GPU without bfloat16, keep fp16 and cast "
    "the trainable parameters to float32.",
    links=("https://github.com/h2oai/h2o-llmstudio/issues/628", "https://github.com/pytorch/pytorch/issues/127176"),
    signatures=(r"non_finite_check_and_unscale_cuda. not implemented for 'BFloat16'",),
)
