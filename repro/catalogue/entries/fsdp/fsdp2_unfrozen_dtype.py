from ....core.cell import Cell, Precision, ShardedUnits, Strategy
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    own_unit = cell.strategy is not Strategy.DDP and cell.sharded_units is ShardedUnits.LAYER
    return own_unit and cell.precision is Precision.BF16 and traits.unfreezes_parameters


BUG = Bug(
    id="fsdp2-unfrozen-dtype",
    title="FSDP2 crashes in mixed precision on a unit that was frozen in the first forward",
    topic=Topic.FSDP,
    symptom=Verdict.CRASH,
    cause="In the first forward, a unit reads the dtypes of its gradients from its trainable parameters. One that has "
    "none keeps no dtype, so a later gradient is never cast back from param_dtype.",
    trigger="FSDP2 or HSDP with a param_dtype, and a unit that is frozen in the first forward and trained later.",
    advice="Upgrade to torch 2.14, or run one forward before you freeze the unit.",
    links=("https://github.com/pytorch/pytorch/issues/186998",),
    affected=(Affected("torch", ">=2.8,<2.14"),),
    signatures=(r"attempting to assign a gradient with dtype '[\w:]+' to a tensor with (grad_)?dtype",),
    clues=(r"foreach_reduce",),
    onset=Onset.NEXT_FORWARD,
    example="strategy=fsdp2 precision=bf16-mixed workload=gan_toggle optimization=manual",
    strikes=_strikes,
)
