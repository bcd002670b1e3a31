from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="fsdp-layer-class-missing",
    title="the layer class that FSDP should wrap is not in the model",
    topic=Topic.FSDP,
    symptom=Verdict.CRASH,
    cause="The wrapping policy finds its layers by the exact name of their class.",
    trigger="A configuration copied from another model, a renamed class, or a default accelerate configuration that "
    "turns FSDP on.",
    advice="Set fsdp_transformer_layer_cls_to_wrap to the class of the block that print(model) shows, such as "
    "LlamaDecoderLayer.",
    links=(
        "https://github.com/tatsu-lab/stanford_alpaca/issues/58",
        "https://github.com/axolotl-ai-cloud/axolotl/issues/394",
    ),
    signatures=(r"Could not find the transformer layer class",),
)
