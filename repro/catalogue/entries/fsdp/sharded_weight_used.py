from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="sharded-weight-used",
    title="a weight is used while it is still sharded",
    topic=Topic.FSDP,
    symptom=Verdict.CRASH,
    cause="FSDP and ZeRO-3 gather a unit's weights only around that unit's forward. At other times a weight is a flat "
    "shard, or under FSDP2 a DTensor.",
    trigger="generate or another method in place of forward, a layer called outside its unit, or a weight tied across "
    "two units.",
    advice="Call the wrapped model itself, and keep tied weights in one unit. For another method, use "
    "register_fsdp_forward_method (FSDP2) or FSDP.summon_full_params, on every rank. If the DTensor "
    "comes from tensor parallelism instead, make the plain tensor a DTensor too.",
    links=(
        "https://github.com/Lightning-AI/pytorch-lightning/issues/20255",
        "https://github.com/huggingface/trl/issues/4550",
        "https://github.com/pytorch/pytorch/issues/156535",
    ),
    signatures=(
        r"'weight' must be 2-D",
        r"got mixed torch\.Tensor and DTensor",
        r"weight should have at least three dimensions",
    ),
    clues=(
        r"(?i)fsdp|deepspeed|fully_shard|'weight' must be 2-D",
        r"aten\.(mm|addmm|linear|embedding|convolution|native_layer_norm)\.",  # these take a weight
    ),
)
