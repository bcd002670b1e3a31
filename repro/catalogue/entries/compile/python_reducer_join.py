from ....core.cell import Cell, Compile
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic
from ..collectives import collective_mismatch


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.compile is Compile.PYTHON_REDUCER and cell.joins


BUG = Bug(
    id="python-reducer-join",
    title="DDP's Python reducer ignores Join",
    topic=Topic.COMPILE,
    symptom=Verdict.HANG,
    cause="With the Python reducer, DDP's forward never tells Join that this rank still trains. A rank that has run "
    "out waits for that message, and meets a gradient's all-reduce in its place.",
    trigger='torch._dynamo.config.optimize_ddp = "python_reducer" under Join, once a rank has run out of inputs.',
    advice="Leave optimize_ddp as it is, or give every rank the same number of steps.",
    affected=(Affected("torch", ">=2.7"),),
    or_else=(Verdict.CRASH,),
    signatures=collective_mismatch.BUG.signatures,
    clues=(r"compiled_accum_grad_hook",),
    onset=Onset.END_OF_FIRST_BACKWARD,
    example="compile=python_reducer uneven_inputs=join",
    strikes=_strikes,
    no_diff="no change to upstream's source has been proven. A rank that has joined would have to repeat each "
    "gradient's all-reduce, in an order that only the others' backward shows",
)
