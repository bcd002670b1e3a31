from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="plain-weights-into-shards",
    title="whole weights are copied to or from a sharded model",
    topic=Topic.FSDP,
    symptom=Verdict.CRASH,
    cause="After fully_shard the parameters and the state dict hold DTensors, and copy_ cannot mix one with a plain "
    "tensor.",
    trigger="load_state_dict of an ordinary checkpoint after fully_shard, or sharded weights copied into a model that "
    "is not sharded, such as an EMA or an inference engine.",
    advice="Load before fully_shard, or use set_model_state_dict with StateDictOptions(full_state_dict=True). To copy "
    "weights out, call full_tensor() on each, on every rank.",
    links=("https://github.com/pytorch/pytorch/issues/136336",),
    signatures=(r"copy_\.default:? got mixed torch\.Tensor and DTensor",),
    overrules=("sharded-weight-used", "plain-tensor-meets-dtensor"),
)
