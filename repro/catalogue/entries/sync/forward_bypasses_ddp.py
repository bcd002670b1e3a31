from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="forward-bypasses-ddp",
    title="the loss is computed without the DDP wrapper",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="DDP prepares its all-reduce in the wrapper's forward. A backward that follows no such forward leaves each "
    "rank with its own gradients.",
    trigger="A training forward through model.module, through the network as it was before wrapping, or through a "
    "method other than forward.",
    advice="Call the wrapper: model(x). If the loss is computed in another method, call that method from forward.",
    links=("https://github.com/jingyaogong/minimind/pull/854",),
)
