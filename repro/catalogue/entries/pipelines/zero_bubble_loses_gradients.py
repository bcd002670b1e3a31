from ....core.cell import Cell, ShardedUnits, Strategy
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Fix, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    nested = cell.strategy is Strategy.FSDP2 and cell.sharded_units is ShardedUnits.LAYER
    return cell.pipeline.splits_the_backward and nested


BUG = Bug(
    id="zero-bubble-loses-gradients",
    title="a zero-bubble schedule loses the gradients of nested FSDP2 units",
    topic=Topic.PIPELINES,
    symptom=Verdict.MISMATCH,
    cause="These schedules split a backward in two, and list the weights of a stage before the backward gathers them. "
    "A unit that was sharded again after its forward gives its shards, which are not in the graph, so its weights "
    "are passed over. torch does not document this.",
    trigger="ScheduleInterleavedZeroBubble or ScheduleZBVZeroBubble, and a stage with fully_shard on its layers.",
    advice="Shard with reshard_after_forward=False, or use ScheduleInterleaved1F1B.",
    affected=(Affected("torch", ">=2.7"),),
    fix=Fix(
        "a stage gathers its FSDP2 units before each half of a split backward",
        "An all-gather, with no overlap, for each unit that a forward has sharded again.",
        releases=">=2.13",
    ),
    example="pipeline=interleaved_zero_bubble world_size=4 strategy=fsdp2",
    strikes=_strikes,
)
