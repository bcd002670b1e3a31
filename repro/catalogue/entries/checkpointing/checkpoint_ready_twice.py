from ....core.cell import Cell, Checkpointing
from ....core.outcome import Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Fix, Onset, OriginalStack, Topic


def _triggers(cell: Cell, traits: Traits) -> bool:
    twice = traits.checkpoints_a_parameter_twice or cell.find_unused_parameters
    return cell.uses_reducer and cell.checkpointing is Checkpointing.REENTRANT and twice and not cell.static_graph


BUG = Bug(
    id="checkpoint-ready-twice",
    title="reentrant checkpointing marks a parameter ready twice",
    topic=Topic.CHECKPOINTING,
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
    ),
    fix=Fix(
        setting="use_reentrant=False",
        summary="blocks are still recomputed",
        cost="The forward pass keeps its autograd graph. Until a backward has shown the fault, checkpoints stay "
        "reentrant, and their backward is synced after it has run and not during it.",
        overrides=lambda cell, traits: (
            {"checkpointing": Checkpointing.NON_REENTRANT} if _triggers(cell, traits) else {}
        ),
    ),
    original=OriginalStack(
        "3.12",
        ("torch==2.6.0", "numpy"),
        "2025-04-01",
        note="The report names no torch version. The line numbers of its three torch frames are those of 2.6.0.",
    ),
    onset=Onset.FIRST_BACKWARD,
    strikes=lambda cell, traits, stack: _triggers(cell, traits),
    no_diff="torch documents that DDP has these limits under reentrant checkpoints",
)
