from ....core.outcome import Verdict
from ...entry import Affected, Bug, Topic

BUG = Bug(
    id="accelerate-clip-ignored",
    title="under DeepSpeed, accelerate ignores the limit of clip_grad_norm_",
    topic=Topic.OTHER_STRATEGIES,
    symptom=Verdict.MISMATCH,
    cause="DeepSpeed clips and steps within accelerator.backward, by the gradient_clipping of its own config, which is "
    "1.0 by default in DeepSpeed 0.20. accelerator.clip_grad_norm_ then only returns the norm. A comment in its source "
    "says so, and its documentation does not.",
    trigger="accelerator.clip_grad_norm_, or the HF Trainer's max_grad_norm, with a DeepSpeed config that has another "
    "gradient_clipping or none.",
    advice='Set "gradient_clipping" in the DeepSpeed config to the same limit.',
    links=(
        "https://github.com/axolotl-ai-cloud/axolotl/issues/1381",
        "https://github.com/huggingface/transformers/issues/37566",
    ),
    affected=(Affected("accelerate"),),
    no_diff="accelerate leaves clipping to DeepSpeed on purpose",
)
