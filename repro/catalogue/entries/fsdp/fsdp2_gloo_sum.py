from ....core.cell import Cell, Strategy
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.strategy is not Strategy.DDP and stack.backend == "gloo"


BUG = Bug(
    id="fsdp2-gloo-sum",
    title="FSDP2 on gloo adds up the ranks' gradients and does not average them",
    topic=Topic.FSDP,
    symptom=Verdict.MISMATCH,
    cause="FSDP2 leaves the division to its reduce-scatter. In this release gloo accepts ReduceOp.AVG there and "
    "returns the sum, so every gradient is too large by the number of shards.",
    trigger="FSDP2 or HSDP on gloo, with gradients that are reduced in fp32 or bf16.",
    advice="Upgrade to torch 2.9.",
    links=("https://github.com/pytorch/pytorch/issues/162338",),
    affected=(Affected("torch", ">=2.8,<2.9"),),
    example="strategy=fsdp2",
    strikes=_strikes,
)
