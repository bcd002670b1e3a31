from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="scaler-without-gradients",
    title="GradScaler steps an optimizer that has no gradients",
    topic=Topic.PRECISION,
    symptom=Verdict.CRASH,
    cause="The scaler looks for infinities in the optimizer's gradients, and none of its parameters has one.",
    trigger="An optimizer whose layers this step did not use, one built before the parameters were replaced, or "
    "zero_grad between the backward and the step.",
    advice="Build the optimizer from the final model's trainable parameters, and call scaler.step only for an "
    "optimizer with a gradient from this step's backward.",
    links=(
        "https://github.com/nerfstudio-project/nerfstudio/pull/1919",
        "https://github.com/huggingface/accelerate/issues/328",
    ),
    signatures=(r"No inf checks were recorded (for this optimizer|prior to update)",),
)
