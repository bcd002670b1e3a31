from ...core.outcome import Verdict
from ..entry import Affected, Bug, Subject

BUG = Bug(
    id="pipeline-ddp-assert",
    title="a pipeline of DDP stages fails an internal assert in its second step",
    symptom=Verdict.CRASH,
    topic=Subject.PIPELINES,
    cause="To learn its shapes, a stage runs its module once outside no_sync, which arms the reducer. The first and the last "
    "micro-batch then both report their parameters, and the reducer finds twice as many as it has.",
    trigger="A schedule of torch.distributed.pipelining, with stages in DistributedDataParallel.",
    advice="Give each PipelineStage its input_args and output_args.",
    affected=(Affected("torch", ">=2.7"),),
)
