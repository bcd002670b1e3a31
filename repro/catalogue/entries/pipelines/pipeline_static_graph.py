from ....core.cell import Cell
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.is_a_pipeline and cell.uses_reducer and cell.static_graph


BUG = Bug(
    id="pipeline-static-graph",
    title="static_graph leaves the DDP stages of a pipeline unsynced",
    topic=Topic.PIPELINES,
    symptom=Verdict.MISMATCH,
    cause="Under static_graph, DDP learns from its first backward which gradients to wait for. In a pipeline that is "
    "the one which infers the shapes, and it fills no .grad. Where the shapes are given, it is one under no_sync, "
    "which is the crash of static-graph-accumulation. torch does not document this.",
    trigger="A pipeline whose stages are in DistributedDataParallel(static_graph=True).",
    advice="Leave static_graph off. For unused layers, use find_unused_parameters=True.",
    affected=(Affected("torch", ">=2.7"),),
    onset=Onset.FIRST_BACKWARD,
    or_else=(Verdict.CRASH,),
    also_raises=(r"Expected sparse gradient to be defined", r"expect_autograd_hooks_"),  # the second before torch 2.12
    example="pipeline=1f1b world_size=4 static_graph=true",
    strikes=_strikes,
)
