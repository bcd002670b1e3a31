from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="process-group-twice",
    title="init_process_group is called twice",
    topic=Topic.LAUNCH,
    symptom=Verdict.CRASH,
    cause="A process has one default group, and it exists already.",
    trigger="Both the script and a framework make the group, or a second run or test starts in the same process.",
    advice="Call it only if not dist.is_initialized(), or call dist.destroy_process_group() between the runs.",
    links=("https://github.com/NVIDIA/Megatron-LM/pull/521", "https://github.com/pytorch/pytorch/pull/125006"),
    signatures=(r"trying to initialize the default process group twice",),
)
