from ....core.cell import Cell
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.pipeline.splits_the_backward and cell.workload == "frozen_input"


BUG = Bug(
    id="zero-bubble-frozen-stage",
    title="after a frozen stage, a zero-bubble schedule loses the next stage's gradients",
    topic=Topic.PIPELINES,
    symptom=Verdict.MISMATCH,
    cause="These schedules find a stage's weights on the way to the gradient of its input. After a frozen stage the "
    "input needs none, so they find no weights, and that stage never trains. torch does not document this.",
    trigger="ScheduleInterleavedZeroBubble or ScheduleZBVZeroBubble, and a first stage that is frozen whole, as in "
    "fine-tuning.",
    advice="Call requires_grad_() on the frozen stage's output, or use ScheduleInterleaved1F1B, whose stages go round "
    "the ranks and not in a V.",
    affected=(Affected("torch", ">=2.12"),),
    or_else=(Verdict.CRASH,),
    also_raises=(r"has gradients None and is expecting to send gradients",),  # in torch 2.12
    example="pipeline=zbv workload=frozen_input",
    strikes=_strikes,
)
