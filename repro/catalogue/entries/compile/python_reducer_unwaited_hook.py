from ....core.cell import Cell, CommHook, Compile
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.compile is Compile.PYTHON_REDUCER and cell.comm_hook is CommHook.FP16_COMPRESS


BUG = Bug(
    id="python-reducer-unwaited-hook",
    title="DDP's Python reducer does not wait for a compressing hook",
    topic=Topic.COMPILE,
    symptom=Verdict.MISMATCH,
    cause="It drops the future that a comm hook returns. Under compiled autograd the hook is traced and needs none, "
    "and torch documents that this reducer is meant for that. In a plain backward, the optimizer steps before "
    "the average has arrived.",
    trigger='torch._dynamo.config.optimize_ddp = "python_reducer" with fp16_compress_hook or bf16_compress_hook, and a '
    "backward that is not compiled.",
    advice="Compile the backward too (torch._dynamo.config.compiled_autograd = True), drop the hook, or leave "
    "optimize_ddp as it is.",
    affected=(Affected("torch", ">=2.7"),),
    example="compile=python_reducer comm_hook=fp16_compress",
    strikes=_strikes,
)
