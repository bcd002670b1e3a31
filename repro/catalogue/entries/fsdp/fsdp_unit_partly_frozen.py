from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="fsdp-unit-partly-frozen",
    title="one FSDP unit has both frozen and trainable parameters",
    topic=Topic.FSDP,
    symptom=Verdict.CRASH,
    cause="By default FSDP replaces a unit's parameters with one flat parameter, which is frozen or trained as a "
    "whole.",
    trigger="LoRA or frozen layers with use_orig_params=False.",
    advice="Pass use_orig_params=True (torch 2.1 or later), wrap the trainable layers as units of their own, or use "
    "fully_shard.",
    links=("https://github.com/ByteDance-Seed/Bagel/issues/85", "https://github.com/mosaicml/llm-foundry/issues/414"),
    signatures=(
        r"Must flatten tensors with uniform `?requires_grad",
        r"FlatParameter`? requires uniform `?requires_grad",
    ),
)
