from ....core.cell import Cell
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic
from ..collectives import collective_mismatch


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.joins and cell.skips_unused_buckets and traits.leaves_parameters_unused


BUG = Bug(
    id="join-skip-unused",
    title="Join hangs with skip_all_reduce_unused_params",
    topic=Topic.JOIN,
    symptom=Verdict.HANG,
    cause="A rank that has joined all-reduces every bucket, also those that the ranks which still train skip as "
    "unused.",
    trigger="Join with skip_all_reduce_unused_params=True, and a bucket whose parameters are all unused.",
    advice="Turn skip_all_reduce_unused_params off, or freeze the unused parameters.",
    affected=(Affected("torch", ">=2.8"),),
    or_else=(Verdict.CRASH,),
    signatures=collective_mismatch.BUG.signatures,
    clues=(r"_match_all_reduce_for_bwd_pass",),
    onset=Onset.NEXT_FORWARD,
    example="uneven_inputs=join find_unused_parameters=true skip_all_reduce_unused_params=true buckets=many "
    "workload=unused_branch",
    strikes=_strikes,
    no_diff="it lies in torch's C++, which a diff to the installed package cannot reach: the reducer of a rank that "
    "trains decides alone which buckets it skips",
)
