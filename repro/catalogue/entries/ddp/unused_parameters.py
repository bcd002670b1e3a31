from ....core.cell import Cell
from ....core.outcome import Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Fix, Onset, OriginalStack, Topic

# A workaround that turns the search on must not wake skip_all_reduce_unused_params, which has bugs of its own.
SEARCH = {"find_unused_parameters": True, "skip_all_reduce_unused_params": False}
BROUGHT_BY_THE_SEARCH = ("checkpoint-ready-twice", "join-unused-zero-gradient")
SEARCH_COST = (
    "Two walks of the autograd graph, a Python hook for each parameter, and a small all-reduce in each synced "
    "backward. One with a reentrant checkpoint, and any before torch 2.1, is synced after it has run and not during it."
)


def search_on(cell: Cell, traits: Traits) -> dict[str, bool]:
    return {} if cell.static_graph or cell.find_unused_parameters else SEARCH


BUG = Bug(
    id="unused-parameters",
    title="a parameter that takes no part in the loss stalls the reducer",
    topic=Topic.DDP,
    symptom=Verdict.CRASH,
    cause="DDP waits for a gradient from every trainable parameter before it all-reduces a bucket. One that gets "
    "none leaves the bucket unsent: the optimizer steps on unsynced gradients, and the next forward raises.",
    trigger="A trainable parameter that the loss does not reach, on any rank, with neither find_unused_parameters "
    "nor static_graph.",
    advice="Freeze or remove a parameter that is never used. If it is used only at times, pass "
    "find_unused_parameters=True, and check that it does get gradients: the flag also hides a layer that is cut off "
    "by mistake. TORCH_DISTRIBUTED_DEBUG=INFO names the parameters.",
    links=("https://github.com/pytorch/pytorch/issues/42793",),
    affected=(Affected("torch"),),
    signatures=(
        r"Expected to have finished reduction in the prior iteration(?!.*training graph has changed)",
        r"LightningModule has parameters that were not used in producing the loss",
    ),
    fix=Fix(
        setting="find_unused_parameters=True",
        summary="DDP searches for unused parameters in each backward",
        cost=SEARCH_COST,
        overrides=search_on,
        brings=BROUGHT_BY_THE_SEARCH,
    ),
    original=OriginalStack(
        "3.10",
        ("torch==2.1.0", "pytorch-lightning==2.1.0"),
        "2023-10-31",
        note="This error has many reports, on many releases. The stack is that of multi-optimizer-unused-parameters, "
        "which gives both torch's wording and Lightning's.",
    ),
    onset=Onset.NEXT_FORWARD,
    strikes=lambda cell, traits, stack: (
        cell.uses_reducer
        and traits.leaves_parameters_unused
        and traits.backwards == 1
        and not (cell.find_unused_parameters or cell.static_graph)
    ),
    no_diff="it comes from a setting of your own script: such a model needs find_unused_parameters=True",
)
