from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="resume-loses-loss-scale",
    title="the loss scale does not come back after a resume",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="The scaler starts again from its first scale, so it skips steps, or lets small gradients underflow, "
    "until it has found its scale again.",
    trigger="A GradScaler is left out of the checkpoint.",
    advice="Save scaler.state_dict() after scaler.update(), and call scaler.load_state_dict.",
    cures=(
        (
            "accelerate",
            'Let Accelerator(mixed_precision="fp16") own the scaler, or call register_for_checkpointing on yours.',
        ),
        ("deepspeed", "Call engine.load_checkpoint with load_optimizer_states=True, which also restores the scale."),
    ),
)
