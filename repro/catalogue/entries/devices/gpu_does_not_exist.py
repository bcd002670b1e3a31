from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="gpu-does-not-exist",
    title="a rank asks for a GPU that is not there",
    topic=Topic.DEVICES,
    symptom=Verdict.CRASH,
    cause="A process numbers its visible GPUs from 0, and the index is beyond the last.",
    trigger="More ranks on a node than GPUs, the global rank used as the index on a second node, or a physical index "
    "used under CUDA_VISIBLE_DEVICES.",
    advice="Keep --nproc-per-node at most torch.cuda.device_count(), and choose the device by LOCAL_RANK.",
    links=("https://github.com/tatsu-lab/stanford_alpaca/issues/67", "https://github.com/hustvl/Vim/issues/61"),
    signatures=(r"invalid device ordinal",),
)
