from ....core.outcome import Verdict
from ...entry import Bug, Detail, Topic

BUG = Bug(
    id="checkpoint-holds-objects",
    title="torch.load refuses a checkpoint that holds more than tensors",
    topic=Topic.RESUME,
    symptom=Verdict.CRASH,
    cause="From torch 2.6, torch.load defaults to weights_only=True, and rejects any class that is not on its list.",
    trigger="Resuming from a file with numpy's random state, a config or DeepSpeed's loss scaler in it.",
    advice="If you trust the file, pass weights_only=False, or allow the class with "
    "torch.serialization.add_safe_globals. If a library makes the call, upgrade it.",
    links=(
        "https://github.com/Lightning-AI/pytorch-lightning/issues/20643",
        "https://github.com/modelscope/ms-swift/issues/5808",
    ),
    signatures=(
        r"Weights only load failed\. This file can still be loaded",
        r"Unsupported global: GLOBAL \S+ was not an allowed global",
    ),
    detail=Detail(r"Unsupported global: GLOBAL (\S+)", r"the file holds \1"),
)
