from ....core.cell import Cell, ShardedUnits, Strategy
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic
from ..collectives import collective_mismatch


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    evened_out = cell.reduce_scatter_unused_params and cell.sharded_units is ShardedUnits.MODEL
    return cell.strategy is not Strategy.DDP and traits.differs_by_rank and not evened_out


BUG = Bug(
    id="fsdp2-rank-branch",
    title="FSDP2 mixes up layers that only some ranks use",
    topic=Topic.FSDP,
    symptom=Verdict.MISMATCH,
    cause="A unit reduces only the parameters that have a gradient on this rank, and gathers its weights only where it "
    "runs. Where ranks use different layers of one shape, the collectives agree in size and not in meaning, so "
    "the layers are averaged together in silence. Otherwise they hang. torch documents "
    "set_reduce_scatter_unused_params for this.",
    trigger="FSDP2 or HSDP, and ranks that use different layers, such as experts or the encoder of one modality.",
    advice="Keep those layers in a unit that every rank runs, and call set_reduce_scatter_unused_params(True), from "
    "torch 2.13. Shard their parent, not a list of them. Or run every layer on every rank, and multiply the "
    "unwanted outputs by zero.",
    links=("https://github.com/pytorch/pytorch/issues/158719",),
    affected=(Affected("torch", ">=2.6"),),
    or_else=(Verdict.HANG, Verdict.CRASH),
    signatures=collective_mismatch.BUG.signatures,
    clues=(r"foreach_reduce",),
    onset=Onset.FIRST_BACKWARD,
    example="strategy=fsdp2 workload=branch_by_rank",
    strikes=_strikes,
    no_diff="torch documents that ranks which use different parameters need set_reduce_scatter_unused_params",
)
