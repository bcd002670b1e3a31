from ....core.cell import Cell, Optimizer
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic
from ..collectives import collective_mismatch
from . import join_zero_stale_shard


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    several = cell.accumulate_grad_batches > 1 or traits.backwards > 1
    return cell.joins and cell.optimizer is Optimizer.ZERO and several


BUG = Bug(
    id="join-zero-accumulation",
    title="Join with ZeRO hangs when a step has several forwards",
    topic=Topic.JOIN,
    symptom=Verdict.HANG,
    cause="Join runs every hook once for each forward of the ranks that still train. ZeRO's hook steps, which "
    "broadcasts the shards, while those ranks step only once a window.",
    trigger="Join([ddp, zero]) with gradient accumulation, several losses or several optimizers, once a rank has run "
    "out of inputs.",
    advice="Give every rank the same number of steps, or use an optimizer that is not sharded.",
    affected=(Affected("torch", ">=1.11"),),
    or_else=(Verdict.CRASH,),
    signatures=collective_mismatch.BUG.signatures,
    clues=(r"zero_redundancy_optimizer\.py.*in main_hook",),
    onset=Onset.HALF_WAY,
    fix=join_zero_stale_shard.FIX,
    example="uneven_inputs=join accumulate_grad_batches=2 optimizer=zero",
    strikes=_strikes,
    no_diff="no change to upstream's source has been proven. Join runs all its hooks once for each forward, and a "
    "separate round for ZeRO's step breaks the joinables that come after it",
)
