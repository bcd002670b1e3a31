from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="rank-killed",
    title="a rank was killed from outside, most often for lack of host memory",
    topic=Topic.LAUNCH,
    symptom=Verdict.CRASH,
    cause="SIGKILL (exit code -9) leaves no traceback. The kernel sends it when the machine or the container runs out "
    "of RAM, which is not GPU memory. A scheduler or a person can send it too.",
    trigger="Each rank loads the whole model or data set into RAM, or many DataLoader workers each hold a copy.",
    advice="Confirm it with dmesg or the scheduler's accounting. Then ask for more RAM, use fewer ranks or workers on "
    "a node, or load the weights lazily (mmap=True, or the meta device).",
    links=("https://github.com/tatsu-lab/stanford_alpaca/issues/245", "https://github.com/meta-llama/llama/issues/928"),
    signatures=(
        r"exitcode\s*: -9\b",
        r"Signal 9 \(SIGKILL\) received",
        r"terminated with signal SIGKILL",
        r"Detected \d+ oom.kill event",
        r"died with <Signals\.SIGKILL",
    ),
)
