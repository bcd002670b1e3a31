from ....core.cell import Cell
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.pipeline.splits_the_backward and traits.calls_a_layer_around_another


BUG = Bug(
    id="zero-bubble-shared-layer",
    title="a zero-bubble schedule crashes on a weight that is used before and after another layer",
    topic=Topic.PIPELINES,
    symptom=Verdict.CRASH,
    cause="These schedules run one backward for each group of weights, and do not retain the graph. That of a weight "
    "with two uses passes through the layers between them, so those layers' saved tensors are needed twice and freed "
    "the first time. torch does not document this.",
    trigger="ScheduleInterleavedZeroBubble or ScheduleZBVZeroBubble, and a stage that reuses or ties a weight around "
    "another trained layer, as in a(b(a(x))).",
    advice="Use ScheduleInterleaved1F1B, whose stages go round the ranks and not in a V.",
    affected=(Affected("torch", ">=2.7"),),
    onset=Onset.FIRST_BACKWARD,
    signatures=(r"Trying to backward through the graph a second time",),
    clues=(r"stage_backward_weight",),
    example="pipeline=zbv workload=graph.linear0.linear1.reuse2_1",
    strikes=_strikes,
)
