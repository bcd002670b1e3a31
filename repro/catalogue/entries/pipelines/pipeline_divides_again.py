from ....core.cell import Cell
from ....core.outcome import Environment, Verdict
from ....core.pipeline_axis import RANKS_OF_A_PIPELINE
from ....core.traits import Traits
from ...entry import Affected, Bug, Fix, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    tied_across_stages = cell.workload == "tied" and cell.pipeline.stages > RANKS_OF_A_PIPELINE
    return cell.is_a_pipeline and (cell.accumulate_grad_batches > 1 or tied_across_stages)


BUG = Bug(
    id="pipeline-divides-again",
    title="a pipeline divides accumulated or tied gradients again",
    topic=Topic.PIPELINES,
    symptom=Verdict.MISMATCH,
    cause="At the end of its step, each stage divides all of .grad by the number of micro-batches. That includes what "
    "an earlier step() left there, or another stage that shares the weight. The docs of scale_grads name neither "
    "case.",
    trigger="Several calls of schedule.step() for one optimizer step, or a weight that two stages of one rank share.",
    advice="Build the schedule with scale_grads=False, and divide the loss by the number of micro-batches.",
    links=("https://github.com/pytorch/torchtitan/issues/1733", "https://github.com/pytorch/torchtitan/pull/1732"),
    affected=(Affected("torch", ">=2.7"),),
    fix=Fix(
        "a step multiplies the gradients that it finds by the number of micro-batches, and divides each once at its "
        "end",
        "One more pass over gradients that were there before the step. In fp16, they need room for that factor.",
        releases=">=2.13",
    ),
    example="pipeline=gpipe accumulate_grad_batches=2",
    strikes=_strikes,
)
