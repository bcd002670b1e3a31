from ....core.cell import Cell
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic
from ..collectives import collective_mismatch


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.skips_unused_buckets and traits.differs_by_rank and cell.world_size > 1


BUG = Bug(
    id="skip-unused-rank-branch",
    title="skip_all_reduce_unused_params mixes up layers that only some ranks use",
    topic=Topic.DDP,
    symptom=Verdict.MISMATCH,
    cause="Each rank skips the buckets that it did not use, so their all-reduces no longer pair up. Buckets of one "
    "size are averaged with each other in silence. torch documents that the unused parameters must be the same "
    "on all ranks, and warns of a hang.",
    trigger="skip_all_reduce_unused_params=True, and ranks that use different layers.",
    advice="Turn skip_all_reduce_unused_params off.",
    affected=(Affected("torch", ">=2.8"),),
    or_else=(Verdict.HANG, Verdict.CRASH),
    signatures=collective_mismatch.BUG.signatures,
    clues=(r"skip_all_reduce_unused_params",),
    onset=Onset.FIRST_BACKWARD,
    example="find_unused_parameters=true skip_all_reduce_unused_params=true buckets=many workload=branch_by_rank",
    strikes=_strikes,
    no_diff="torch documents that this option needs the same unused parameters on all ranks",
)
