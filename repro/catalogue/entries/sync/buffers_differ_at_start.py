from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="buffers-differ-at-start",
    title="ranks start from different buffers",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="FSDP2 never syncs buffers, and a state dict leaves out those that are not persistent. So each rank trains "
    "the shared weights for a model of its own.",
    trigger="Rotary frequencies after to_empty() and a load on rank 0; or a random projection under a seed for each "
    "rank, with FSDP2 or broadcast_buffers=False.",
    advice="Compute the buffers again on every rank after to_empty(), or broadcast model.buffers() from rank 0.",
    links=("https://github.com/hiyouga/LlamaFactory/pull/10820",),
)
