from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="process-group-missing",
    title="distributed code runs without a process group",
    topic=Topic.LAUNCH,
    symptom=Verdict.CRASH,
    cause="DDP, DistributedSampler, the collectives and SyncBatchNorm need the group that init_process_group makes in "
    "each process.",
    trigger="A run on one GPU of code or a configuration meant for several, often with SyncBatchNorm; a call before "
    "init_process_group or after destroy_process_group.",
    advice="Call init_process_group first and launch with torchrun, even for one process. Otherwise guard the call "
    "with dist.is_initialized(), and use BatchNorm for SyncBatchNorm.",
    links=("https://github.com/NiccoloCavagnero/PEM/issues/10", "https://github.com/VCIP-RGBD/DFormer/issues/2"),
    signatures=(r"Default process group (has not been|is not) initialized",),
)
