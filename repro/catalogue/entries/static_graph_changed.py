from ...outcome import Verdict
from ..entry import Affected, Bug, Fix, Onset

BUG = Bug(
    id="static-graph-changed",
    title="the graph changes although static_graph promises that it will not",
    symptom=Verdict.CRASH,
    cause="static_graph fixes the set of used parameters at the first backward. A later backward that reaches more "
    "of them raises at once. One that reaches fewer leaves the step unsynced, and the next forward raises.",
    trigger="static_graph=True, and backwards that reach different parameters: a branch, a dropped head, or a "
    "generator and a discriminator.",
    advice="Replace static_graph=True with find_unused_parameters=True.",
    links=("https://github.com/pytorch/pytorch/pull/55248",),
    affected=(Affected("torch", ">=1.11"),),
    signatures=(
        r"[Yy]our training graph has changed in this iteration",
        # Lightning rewords this error as it does that of an unused parameter.
        r"LightningModule has parameters that were not used in producing the loss",
    ),
    clues=(r"[Yy]our training graph has changed", r"static_graph\W{1,3}True"),
    fix=Fix(
        summary="replaces static_graph with find_unused_parameters",
        cost="Gives up static_graph, for a walk of the autograd graph and one small all-reduce in each synced "
        "backward. Reentrant checkpointing then needs the fix for checkpoint-ready-twice too.",
        overrides=lambda cell: {"static_graph": False, "find_unused_parameters": True} if cell.static_graph else {},
    ),
    onset=Onset.NEXT_FORWARD,
    strikes=lambda cell, traits, stack: cell.static_graph and traits.graph_changes,
)
