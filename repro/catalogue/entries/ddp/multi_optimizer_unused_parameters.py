from ....core.outcome import Verdict
from ...entry import Affected, Bug, Fix, Onset, OriginalStack, Topic
from . import unused_parameters

BUG = Bug(
    id="multi-optimizer-unused-parameters",
    title="several backwards a step each reach only a part of one DDP model",
    topic=Topic.DDP,
    symptom=Verdict.CRASH,
    cause="One reducer covers the whole model, such as a generator and a discriminator, and each backward reaches "
    "only a part of it. With find_unused_parameters=True the gradients are right, but a backward that happens to "
    "reach everything warns that the flag is not needed.",
    trigger="More than one backward a step through one DDP wrapper: .detach(), toggle_optimizer, or two losses.",
    advice="Pass find_unused_parameters=True (in Lightning, strategy='ddp_find_unused_parameters_true') and ignore "
    "the warning that it found none, or wrap each network in a DDP of its own. Do not use static_graph.",
    links=(
        "https://github.com/Lightning-AI/pytorch-lightning/issues/19238",
        "https://github.com/Lightning-AI/pytorch-lightning/issues/20328",
    ),
    affected=(Affected("torch"),),
    signatures=unused_parameters.BUG.signatures,
    clues=(r"manual_backward", r"toggle_optimizer"),
    fix=Fix(
        setting="find_unused_parameters=True",
        summary="DDP searches for unused parameters in each backward, without the false warning",
        cost=f"{unused_parameters.SEARCH_COST} Each still sends the buckets of the whole model.",
        overrides=unused_parameters.search_on,
        brings=unused_parameters.BROUGHT_BY_THE_SEARCH,
    ),
    original=OriginalStack("3.10", ("torch==2.1.0", "pytorch-lightning==2.1.0"), "2023-10-31"),
    onset=Onset.NEXT_FORWARD,
    strikes=lambda cell, traits, stack: (
        cell.uses_reducer
        and traits.leaves_parameters_unused
        and traits.backwards > 1
        and not (cell.find_unused_parameters or cell.static_graph)
    ),
    no_diff="it comes from a setting of your own script: such a model needs find_unused_parameters=True",
)
