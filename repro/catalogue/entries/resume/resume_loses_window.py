from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="resume-loses-window",
    title="a checkpoint within an accumulation window loses its gradients",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="A checkpoint holds the place in the window but not .grad, so the first step after the resume lacks "
    "some micro-batches.",
    trigger="Gradients accumulate, and the job saves by batches or by time rather than by optimizer steps.",
    advice="Save only straight after an optimizer step.",
    cures=(
        (
            "lightning",
            "Save only after an optimizer step, as ModelCheckpoint(every_n_train_steps=N) does. Keep "
            "val_check_interval a multiple of accumulate_grad_batches.",
        ),
        ("accelerate", "Call save_state only if accelerator.sync_gradients is true."),
        ("deepspeed", "Call save_checkpoint only after the engine.step() of an accumulation boundary."),
    ),
)
