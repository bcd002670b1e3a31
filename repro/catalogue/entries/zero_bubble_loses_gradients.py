from ...core.outcome import Verdict
from ..entry import Affected, Bug, Subject

BUG = Bug(
    id="zero-bubble-loses-gradients",
    title="a zero-bubble schedule loses the gradients of nested FSDP2 units",
    symptom=Verdict.MISMATCH,
    topic=Subject.PIPELINES,
    cause="These schedules split a backward in two, and list the weights of a stage before the backward gathers them. A unit "
    "that was sharded again after its forward gives its shards, which are not in the graph, so its weights are passed over.",
    trigger="ScheduleInterleavedZeroBubble or ScheduleZBVZeroBubble, and a stage with fully_shard on its layers.",
    advice="Shard with reshard_after_forward=False, or use ScheduleInterleaved1F1B.",
    affected=(Affected("torch", ">=2.7"),),
)
