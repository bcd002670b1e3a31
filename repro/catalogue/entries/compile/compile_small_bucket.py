from ....core.cell import Buckets, Cell, Compile
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Fix, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.compile is Compile.DDP_OPTIMIZER and cell.buckets is Buckets.MANY


BUG = Bug(
    id="compile-small-bucket",
    title="torch.compile crashes on a DDP model whose buckets are under 1 MiB",
    topic=Topic.COMPILE,
    symptom=Verdict.CRASH,
    cause="The compiler splits the graph by DDP's bucket size, but takes the first bucket to be 1 MiB whatever DDP was "
    "told, and asserts that it is no larger than the others.",
    trigger="torch.compile inside or around DistributedDataParallel(bucket_cap_mb=...) with less than 1.",
    advice="Use a bucket_cap_mb of 1 or more.",
    affected=(Affected("torch", ">=2.4"),),
    signatures=(r"First bucket should be smaller/equal to other buckets",),
    onset=Onset.BEFORE_ANY_SYNC,
    fix=Fix("caps the compiler's first bucket at DDP's bucket size", "None."),
    example="compile=ddp_optimizer buckets=many",
    strikes=_strikes,
)
