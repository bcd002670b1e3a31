from ...core.cell import Cell, Traits
from ...core.outcome import Environment, Verdict
from ..entry import Affected, Bug, Onset, Subject


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.is_a_pipeline and cell.uses_reducer and cell.static_graph


BUG = Bug(
    id="pipeline-static-graph",
    title="static_graph leaves the DDP stages of a pipeline unsynced",
    symptom=Verdict.MISMATCH,
    topic=Subject.PIPELINES,
    cause="Under static_graph, DDP learns how often each gradient comes in its first backward, and syncs at the end "
    "of it. In a pipeline that is the backward which infers the shapes, or one under no_sync, so the count is wrong "
    "and the stage is never synced again. torch does not document this.",
    trigger="A pipeline whose stages are in DistributedDataParallel(static_graph=True).",
    advice="Leave static_graph off. For unused layers, use find_unused_parameters=True.",
    affected=(Affected("torch", ">=2.7"),),
    onset=Onset.FIRST_BACKWARD,
    example="pipeline=1f1b world_size=4 static_graph=true",
    strikes=_strikes,
)
