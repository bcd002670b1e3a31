from ...core.cell import Cell, Precision, Strategy, Traits
from ...core.outcome import Environment, Verdict
from ..entry import Affected, Bug, Onset, Subject


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.pipeline.splits_the_backward and cell.strategy is Strategy.FSDP2 and cell.precision is Precision.BF16


BUG = Bug(
    id="zero-bubble-half-precision-sum",
    title="a zero-bubble schedule adds up FSDP2's gradients in half precision",
    symptom=Verdict.MISMATCH,
    topic=Subject.PIPELINES,
    cause="FSDP2 moves each micro-batch's gradient to reduce_dtype at the end of its backward, and documents that it "
    "accumulates there. These schedules compute the gradients of weights after that, and add them to one another in "
    "param_dtype. The error is that of bf16's rounding, under 1e-2 for four micro-batches.",
    trigger="A zero-bubble schedule, and FSDP2 with param_dtype=torch.bfloat16 and reduce_dtype=torch.float32.",
    advice="Use ScheduleInterleaved1F1B where the sum over many micro-batches must be exact.",
    affected=(Affected("torch", ">=2.7"),),
    onset=Onset.LAST,
    example="pipeline=zbv world_size=4 strategy=fsdp2 sharded_units=model precision=bf16-mixed",
    strikes=_strikes,
)
