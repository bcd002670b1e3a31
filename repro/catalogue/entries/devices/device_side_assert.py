from ....core.outcome import Verdict
from ...entry import Bug, Detail, Topic

BUG = Bug(
    id="device-side-assert",
    title="a GPU kernel rejects its input, such as an index",
    topic=Topic.DEVICES,
    symptom=Verdict.CRASH,
    cause="A kernel's own check failed. Kernels run behind Python, so the error surfaces at a later call, or in NCCL's "
    "watchdog, neither of which is at fault.",
    trigger="A label that is not below the number of classes, a token id beyond the embedding, or a sequence longer "
    "than the model's positions.",
    advice="Read the kernel's `Assertion ... failed` line, and run the batch on the CPU or with CUDA_LAUNCH_BLOCKING=1 "
    "to get the true line. Then check the largest label and id against the model's sizes.",
    links=("https://github.com/huggingface/transformers/issues/10449", "https://github.com/BradyFU/DVG/issues/6"),
    signatures=(r"device-side assert triggered", r"thread: \[\d+,\d+,\d+\] Assertion"),
    detail=Detail(r"\] (Assertion .{1,200}? failed)", r"\1"),
)
