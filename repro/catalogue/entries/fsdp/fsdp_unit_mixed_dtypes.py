from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="fsdp-unit-mixed-dtypes",
    title="the parameters of one FSDP unit have different dtypes",
    topic=Topic.FSDP,
    symptom=Verdict.CRASH,
    cause="FSDP communicates a unit's parameters as one flat tensor, which has one dtype.",
    trigger="float32 adapters or norms in a bfloat16 model, or quantized weights stored in another dtype.",
    advice="Cast the model to one dtype after adding adapters and before wrapping, or wrap the odd layers as units of "
    "their own. For QLoRA, set bnb_4bit_quant_storage to the model's dtype.",
    links=(
        "https://github.com/eric-mitchell/direct-preference-optimization/issues/90",
        "https://github.com/axolotl-ai-cloud/axolotl/issues/1494",
    ),
    signatures=(
        r"Must flatten tensors with uniform dtype",
        r"FlatParameter`? requires uniform dtype",
        r"FSDP expects uniform original parameter dtype",
    ),
)
