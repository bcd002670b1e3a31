from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="resume-loses-schedule",
    title="the learning rate schedule does not come back after a resume",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="The warm-up or the decay starts again, or is a step off, for the rest of training.",
    trigger="The scheduler is not restored, is built after the optimizer is loaded, is saved before its step, or is "
    "given another length.",
    advice="Save scheduler.state_dict() after scheduler.step(). To resume, build the optimizer and the scheduler as "
    "before, and then load both. Compute a schedule of your own from the restored step.",
    cures=(
        (
            "lightning",
            "Return the scheduler from configure_optimizers, and resume with trainer.fit(model, "
            "ckpt_path=PATH) and the same number of steps. If you do, the checkpoint was written before the "
            "scheduler stepped, as it is for ReduceLROnPlateau: save from on_train_epoch_start instead.",
        ),
        ("transformers", "Leave save_only_model off, and resume with the same max_steps, epochs and warm-up."),
        (
            "accelerate",
            "Pass the scheduler through accelerator.prepare or register_for_checkpointing, and call "
            "save_state after its step.",
        ),
        (
            "deepspeed",
            "Give the scheduler to deepspeed.initialize, and call load_checkpoint with load_lr_scheduler_states=True.",
        ),
    ),
)
