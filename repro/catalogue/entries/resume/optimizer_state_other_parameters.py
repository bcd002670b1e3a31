from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="optimizer-state-other-parameters",
    title="a resumed optimizer holds other parameters than the one that was saved",
    topic=Topic.RESUME,
    symptom=Verdict.CRASH,
    cause="An optimizer's state dict knows its parameters only by their groups and their order.",
    trigger="Layers that were frozen, unfrozen, added or regrouped since the optimizer was first built, or a state "
    "that holds one rank's shard.",
    advice="Build the optimizer over the same parameters, in the same groups and order, as when it was saved: set "
    "requires_grad and repeat any add_param_group before you load. If the change is meant, load only the model.",
    links=("https://github.com/facebookresearch/GloRe/issues/8",),
    signatures=(
        r"loaded state dict contains a parameter group that doesn't match the size",
        r"loaded state dict has a different number of parameter groups",
    ),
)
