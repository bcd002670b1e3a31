from ....core.cell import Cell, CommHook, Compile
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.compile is Compile.PYTHON_REDUCER and cell.comm_hook is CommHook.ALLREDUCE


BUG = Bug(
    id="python-reducer-hook",
    title="DDP's Python reducer crashes with allreduce_hook",
    topic=Topic.COMPILE,
    symptom=Verdict.CRASH,
    cause="The Python reducer hands a comm hook a gradient and its parameter in place of a bucket. The compressing "
    "hooks know that form, and allreduce_hook, like any hook of your own, does not.",
    trigger='torch._dynamo.config.optimize_ddp = "python_reducer" with a comm hook that expects a bucket.',
    advice="Drop allreduce_hook, which only does what DDP does without it, or leave optimize_ddp as it is.",
    affected=(Affected("torch", ">=2.7"),),
    signatures=(r"'tuple' object has no attribute 'buffer'",),
    onset=Onset.FIRST_BACKWARD,
    example="compile=python_reducer comm_hook=allreduce",
    strikes=_strikes,
)
