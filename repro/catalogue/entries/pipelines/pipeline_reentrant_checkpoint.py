from ....core.cell import Cell, Checkpointing
from ....core.outcome import Environment, Verdict
from ....core.pipeline_axis import RANKS_OF_A_PIPELINE
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    # If the one stage before it is frozen, the last has no gradient to hand back.
    hands_back = cell.workload != "frozen_input" or cell.pipeline.stages > RANKS_OF_A_PIPELINE
    infers_gradients = hands_back and Affected("torch", ">=2.12").covers(stack.torch)
    meets_autograd_grad = cell.pipeline.splits_the_backward or (
        infers_gradients and traits.checkpoints_the_way_to_its_input
    )
    return cell.is_a_pipeline and cell.checkpointing is Checkpointing.REENTRANT and meets_autograd_grad


BUG = Bug(
    id="pipeline-reentrant-checkpoint",
    title="a pipeline crashes on reentrant checkpoints",
    topic=Topic.PIPELINES,
    symptom=Verdict.CRASH,
    cause="To learn the shapes of its gradients, a stage calls autograd.grad from torch 2.12 on, and the zero-bubble "
    "schedules call it in every backward. Reentrant checkpointing documents that it cannot run under that; the "
    "schedules do not say that they use it.",
    trigger="torch.distributed.pipelining, and checkpoint(..., use_reentrant=True) in a stage.",
    advice="Use use_reentrant=False.",
    affected=(Affected("torch", ">=2.7"),),
    onset=Onset.BEFORE_ANY_SYNC,
    signatures=(
        r"torch\.utils\.checkpoint is incompatible with \.grad\(\)|Checkpointing is not compatible with \.grad\(\)",
    ),
    clues=(r"pipelining",),
    example="pipeline=gpipe checkpointing=reentrant",
    strikes=_strikes,
)
