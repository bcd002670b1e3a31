from ....core.cell import Cell, Framework, Optimization
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Fix, Onset, OriginalStack, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    manual = cell.framework is Framework.LIGHTNING and cell.optimization is not Optimization.AUTOMATIC
    # Up to torch 2.0.1 the second forward ends the first iteration, and its sync makes up for the first.
    made_up = Affected("torch", "<2.1").covers(stack.torch) and cell.accumulate_grad_batches > 1
    return cell.uses_reducer and cell.static_graph and manual and (traits.leaves_parameters_unused or not made_up)


BUG = Bug(
    id="static-graph-manual-unsynced",
    title="Lightning's manual optimization never syncs under static_graph",
    topic=Topic.DDP,
    symptom=Verdict.MISMATCH,
    cause="With static_graph, the first all-reduce is started by a node that DDP adds to the output of its forward. "
    "manual_backward runs inside that forward, before the node exists, so the reducer never ends its first "
    "iteration and each rank trains on its own gradients.",
    trigger="static_graph=True with automatic_optimization=False, before Lightning 2.6. Up to torch 2.0.1 only the "
    "first backward goes unsynced, which accumulation makes up for.",
    advice="Upgrade to Lightning 2.6, or turn static_graph off.",
    links=(
        "https://github.com/Lightning-AI/pytorch-lightning/issues/18086",
        "https://github.com/Lightning-AI/pytorch-lightning/pull/21251",
    ),
    affected=(Affected("lightning", "<2.6"), Affected("pytorch-lightning", "<2.6")),
    fix=Fix(
        summary="ends the reducer's first iteration after the first manual backward",
        cost="None. From Lightning 2.6 it only refuses a first backward under no_sync.",
    ),
    original=OriginalStack(
        "3.12",
        ("torch==2.6.0", "lightning==2.5.6"),
        "2025-11-10",
        note="It was first reported on Lightning 2.0.5; 2.5.6 is the last release that has it. The torch is that of "
        "checkpoint-ready-twice, so that the two stacks share their files.",
    ),
    onset=Onset.BEFORE_ANY_SYNC,
    strikes=_strikes,
    no_diff="it was fixed upstream in Lightning 2.6.0",
)
