from ....core.cell import Cell, CommHook, Compile
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.compile is Compile.PYTHON_REDUCER and cell.comm_hook is CommHook.NONE and traits.sparse


BUG = Bug(
    id="python-reducer-sparse",
    title="DDP's Python reducer crashes on a sparse gradient",
    topic=Topic.COMPILE,
    symptom=Verdict.CRASH,
    cause="It sends every gradient through a functional all-reduce, which asks for a contiguous copy. A sparse tensor "
    "has none.",
    trigger='torch._dynamo.config.optimize_ddp = "python_reducer" with an embedding that has sparse=True.',
    advice="Build the embedding with sparse=False, or leave optimize_ddp as it is.",
    affected=(Affected("torch", ">=2.8"),),
    signatures=(r"unsupported memory format option Contiguous",),
    clues=(r"compiled_accum_grad_hook",),
    onset=Onset.FIRST_BACKWARD,
    example="compile=python_reducer workload=sparse_embedding",
    strikes=_strikes,
)
