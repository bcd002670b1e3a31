from ...core.outcome import Verdict
from ..entry import Affected, Bug, Subject

BUG = Bug(
    id="zero-bubble-ddp-unsynced",
    title="a zero-bubble schedule never syncs the gradients of DDP stages",
    symptom=Verdict.MISMATCH,
    topic=Subject.PIPELINES,
    cause="These schedules compute the gradients of weights with autograd.grad and set .grad themselves, so the hooks of DDP "
    "do not run.",
    trigger="ScheduleInterleavedZeroBubble or ScheduleZBVZeroBubble, with stages in DistributedDataParallel.",
    advice="Use ScheduleInterleaved1F1B, or replicate from torch.distributed._composable.replicate_with_fsdp.",
    affected=(Affected("torch", ">=2.7"),),
)
