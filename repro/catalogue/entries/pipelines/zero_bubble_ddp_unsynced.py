from ....core.cell import Cell
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Fix, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.pipeline.splits_the_backward and cell.uses_reducer


BUG = Bug(
    id="zero-bubble-ddp-unsynced",
    title="a zero-bubble schedule never syncs the gradients of DDP stages",
    topic=Topic.PIPELINES,
    symptom=Verdict.MISMATCH,
    cause="These schedules compute the gradients of weights with autograd.grad and set .grad themselves, so the hooks "
    "of DDP do not run. DDP documents that it does not work with autograd.grad; the schedules do not say that they "
    "use it.",
    trigger="ScheduleInterleavedZeroBubble or ScheduleZBVZeroBubble, with stages in DistributedDataParallel.",
    advice="Shard each stage as one unit of fully_shard, or use a schedule that does not split the backward, such as "
    "Schedule1F1B with one stage a rank.",
    links=("https://github.com/pytorch/pytorch/issues/144530",),
    affected=(Affected("torch", ">=2.7"),),
    or_else=(Verdict.CRASH,),
    # The bucket of a sparse gradient is never filled.
    also_raises=(r"Expected a proper Tensor but got None", r"!bucket\.lengths\.empty\(\)"),
    fix=Fix(
        "DDP is told of a stage's gradients after its last pass for the weights",
        "The all-reduce of such a stage does not overlap with its backward.",
        releases=">=2.13",
    ),
    example="pipeline=zbv world_size=4 find_unused_parameters=true",
    strikes=_strikes,
)
