from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="object-size-garbled",
    title="a collective of objects receives a garbled size",
    topic=Topic.COLLECTIVES,
    symptom=Verdict.CRASH,
    cause="broadcast_object_list and all_gather_object first exchange the objects' sizes. This rank got other bytes in "
    "their place, and tried to make a buffer that large. Memory is not short.",
    trigger="Another rank is in a different collective, as after a save or a synced log call on some ranks only; or "
    "the exchange of sizes failed or timed out.",
    advice="Look for an earlier error or timeout on any rank. Then run with TORCH_DISTRIBUTED_DEBUG=DETAIL, which "
    "names the collectives that differ, and make that call on every rank.",
    links=("https://github.com/pytorch/pytorch/issues/145965", "https://github.com/huggingface/open-r1/issues/400"),
    signatures=(
        r"Tried to allocate more than 1EB memory",
        r"SymIntArrayRef expected to contain only concrete integers",
        r"Trying to create tensor with negative dimension",
    ),
    clues=(r"more than 1EB|gather_object|_object_list",),
    overrules=("gpu-out-of-memory",),
)
