from ....core.outcome import Verdict
from ...entry import Affected, Bug, Topic

BUG = Bug(
    id="fsdp-empty-shard-load",
    title="an FSDP1 checkpoint does not load if a weight has fewer rows than there are ranks",
    topic=Topic.RESUME,
    symptom=Verdict.CRASH,
    cause="A rank that gets no row of a weight drops its key. torch.distributed.checkpoint takes that for the sign of "
    "a checkpoint from torch 2.3, and looks for the optimizer's param_groups in the format of that release. torch does "
    "not document this.",
    trigger="dcp.load of an optimizer's sharded state under FSDP1 without a device_mesh, and a layer with too few rows "
    "for every rank, such as a head with one output.",
    advice="Pass planner=DefaultLoadPlanner(flatten_sharded_tensors=False) to dcp.load; the checkpoint itself is "
    "sound. Or give FSDP a device_mesh.",
    affected=(Affected("torch", ">=2.4"),),
    signatures=(r"Missing key in checkpoint state_dict: \S*param_groups\.(?!\w)",),
)
