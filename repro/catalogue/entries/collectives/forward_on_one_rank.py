from ....core.outcome import Verdict
from ...entry import Bug, Topic
from . import collective_mismatch

BUG = Bug(
    id="forward-on-one-rank",
    title="one rank evaluates through the DDP wrapper",
    topic=Topic.COLLECTIVES,
    symptom=Verdict.HANG,
    cause="The wrapper's forward broadcasts the model's buffers, even under no_grad. The other ranks never join that "
    "broadcast.",
    trigger="A forward through DDP on some ranks only, of a model that has buffers, such as BatchNorm's.",
    advice="Evaluate with the inner module, model.module(x), or evaluate on every rank.",
    links=("https://github.com/pytorch/pytorch/issues/54059",),
    signatures=collective_mismatch.BUG.signatures,
    clues=(
        r"_sync_(module_)?buffers",
        # Where both ranks are in a broadcast, neither is alone in it.
        r"(?m)_broadcast_coalesced|^(?!.*OpType=BROADCAST.*but Rank.*OpType=BROADCAST).*OpType=BROADCAST",
    ),
)
