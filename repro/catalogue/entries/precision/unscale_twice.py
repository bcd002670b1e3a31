from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="unscale-twice",
    title="gradients are unscaled twice for one step",
    topic=Topic.PRECISION,
    symptom=Verdict.CRASH,
    cause="unscale_ may run once for each optimizer between two calls of scaler.update().",
    trigger="Clipping on every micro-batch of an accumulation, or a step that is skipped without update().",
    advice="Unscale and clip only after the last micro-batch (accelerate: under `if accelerator.sync_gradients`), "
    "then call scaler.step and scaler.update. If the loop is Trainer's, update transformers.",
    links=(
        "https://github.com/huggingface/transformers/issues/23935",
        "https://github.com/huggingface/accelerate/issues/641",
    ),
    signatures=(
        r"unscale_\(\) has already been called on this optimizer",
        r"unscale_\(\) is being called after step\(\)",
    ),
)
