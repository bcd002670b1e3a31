from ...core.cell import Cell, Checkpointing, Traits
from ...core.outcome import Environment, Verdict
from ..entry import Affected, Bug, Fix, Onset, OriginalStack


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    twice = traits.checkpoints_a_parameter_twice or cell.find_unused_parameters
    return cell.uses_reducer and cell.checkpointing is Checkpointing.REENTRANT and twice and not cell.static_graph


BUG = Bug(
    id="checkpoint-ready-twice",
    title="reentrant checkpointing marks a parameter ready twice",
    symptom=Verdict.CRASH,
    cause="A reentrant checkpoint runs a backward of its own, which fires DDP's hooks for the block's parameters. "
    "They fire twice if the block is checkpointed twice. The search for unused parameters cannot see inside the "
    "checkpoint, so it too marks them ready before their hooks do.",
    trigger="Reentrant checkpointing without static_graph, and either a block that runs twice or "
    "find_unused_parameters=True.",
    advice="Pass use_reentrant=False to checkpoint(). static_graph=True also works, until you accumulate gradients "
    "(static-graph-accumulation).",
    links=("https://github.com/ecmwf/WeatherGenerator/issues/1964",),
    affected=(Affected("torch"),),
    signatures=(
        r"Expected to mark a variable ready only once",
        r"has been marked as ready twice",
        r"as the workaround for checkpoint-ready-twice does",
    ),
    fix=Fix(
        setting="use_reentrant=False",
        summary="blocks are still recomputed",
        cost="Needs torch 1.11. The forward pass keeps its autograd graph, and a block's activations "
        "until that block returns.",
        overrides=lambda cell: (
            {"checkpointing": Checkpointing.NON_REENTRANT} if cell.checkpointing is Checkpointing.REENTRANT else {}
        ),
    ),
    original=OriginalStack(
        "3.12",
        ("torch==2.6.0", "numpy"),
        "2025-04-01",
        note="The report names no torch version. The line numbers of its three torch frames are those of 2.6.0.",
    ),
    onset=Onset.FIRST_BACKWARD,
    strikes=_strikes,
)
