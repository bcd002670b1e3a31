from ....core.outcome import Verdict
from ...entry import Bug, Detail, Topic

BUG = Bug(
    id="recomputation-changes-tensors",
    title="a checkpointed block saves other tensors when it is recomputed",
    topic=Topic.CHECKPOINTING,
    symptom=Verdict.CRASH,
    cause="The backward runs a checkpointed block again, and the recomputed tensors must equal the first ones in "
    "number, shape, dtype and device.",
    trigger="A key-value cache that the first run filled (the length doubles), routing or a branch that comes out "
    "differently, another autocast state (the dtype differs), or weights that are sharded again (size 0).",
    advice="Make the block recompute the same thing: turn the cache off while training (use_cache=False), decide "
    "branches outside it, and change no state until the backward is over.",
    links=("https://github.com/pytorch/pytorch/issues/155171", "https://github.com/pytorch/pytorch/issues/141896"),
    signatures=(
        r"Recomputed values for the following tensors have different metadata",
        r"A different number of tensors was saved during the original forward",
    ),
    detail=Detail(
        r"saved metadata: (\{.*?), 'device'.*?recomputed metadata: (\{.*?), 'device'",
        r"the forward saved \1}, and the recomputation \2}",
    ),
)
