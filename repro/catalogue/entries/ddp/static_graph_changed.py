from ....core.cell import Cell, Framework, Optimization
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Fix, Onset, Topic
from . import unused_parameters


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    if cell.uses_reducer:
        return cell.static_graph and traits.graph_changes
    # Lightning's manual_backward arms the usual reducer beside the Python one. It then minds only a graph that grows.
    armed = cell.framework is Framework.LIGHTNING and cell.optimization is not Optimization.AUTOMATIC
    grows = traits.unfreezes_parameters or (traits.graph_changes and traits.backwards == 1)
    return cell.static_graph and armed and not cell.skips_sync and grows


BUG = Bug(
    id="static-graph-changed",
    title="the graph changes although static_graph promises that it will not",
    topic=Topic.DDP,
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
        setting="find_unused_parameters=True in place of static_graph=True",
        summary="DDP searches for unused parameters in each backward",
        cost=unused_parameters.SEARCH_COST,
        brings=unused_parameters.BROUGHT_BY_THE_SEARCH,
        overrides=lambda cell, traits: {**unused_parameters.SEARCH, "static_graph": False} if cell.static_graph else {},
    ),
    onset=Onset.NEXT_FORWARD,
    strikes=_strikes,
    no_diff="it comes from a setting of your own script: static_graph=True promises that the graph does not change",
)
