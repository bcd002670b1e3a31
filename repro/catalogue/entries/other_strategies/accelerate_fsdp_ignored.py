from ....core.outcome import Verdict
from ...entry import Affected, Bug, Topic

BUG = Bug(
    id="accelerate-fsdp-ignored",
    title="on a CPU, accelerate uses DDP where FSDP was asked for",
    topic=Topic.OTHER_STRATEGIES,
    symptom=Verdict.MISMATCH,
    cause="accelerate turns FSDP on only for GPUs and other accelerators. On a CPU it wraps the model in DDP, with no "
    "warning, and the docstring of fsdp_plugin does not say so. Training is right, but says nothing about FSDP.",
    trigger="An Accelerator with an fsdp_plugin, or with ACCELERATE_USE_FSDP, in several processes on a CPU.",
    advice="Try the job on the devices that it will train on. To try FSDP on a CPU, call fully_shard yourself, without "
    "accelerate.",
    affected=(Affected("accelerate"),),
    no_diff="whether to support FSDP on a CPU or to refuse it is accelerate's choice",
)
