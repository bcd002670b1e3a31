from ....core.cell import Cell
from ....core.outcome import Environment, Verdict
from ....core.pipeline_axis import Pipeline
from ....core.traits import Traits
from ...entry import Affected, Bug, Fix, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    # Under 1F1B a forward comes between the two, and disarms it.
    rebuilds_its_buckets = cell.uses_reducer and not cell.find_unused_parameters
    if cell.pipeline is Pipeline.INTERLEAVED_1F1B and traits.leaves_parameters_unused:
        return False  # its next forward finds the first sync unfinished
    return cell.pipeline not in (Pipeline.NONE, Pipeline.ONE_F_ONE_B) and rebuilds_its_buckets


BUG = Bug(
    id="pipeline-ddp-assert",
    title="a pipeline of DDP stages fails an internal assert in its second step",
    topic=Topic.PIPELINES,
    symptom=Verdict.CRASH,
    cause="To learn its shapes, a stage runs its module once outside no_sync, which arms the reducer. The first and "
    "the last micro-batch then both report their parameters, and the reducer finds twice as many as it has. torch "
    "does not document this.",
    trigger="A schedule of torch.distributed.pipelining with stages in DistributedDataParallel, and a stage that has "
    "no forward between its first backward and its last. 1F1B has one, given more micro-batches than stages.",
    advice="Give each PipelineStage its input_args and output_args, so that it infers no shapes.",
    affected=(Affected("torch", ">=2.12"),),
    onset=Onset.NEXT_FORWARD,
    signatures=(r"params_\.size\(\) == rebuilt_param_indices_\.size\(\) INTERNAL ASSERT",),
    also_raises=(r"Expected to mark a variable ready only once",),  # if a layer is unused
    fix=Fix(
        "a DDP stage learns its shapes under no_sync",
        "None.",
        releases=">=2.13",
    ),
    example="pipeline=gpipe world_size=4",
    strikes=_strikes,
)
