from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="resume-from-scratch",
    title="the resumed job starts from scratch",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="All training before the stop is thrown away, and new checkpoints may replace the old ones.",
    trigger="The resuming command is not told of the checkpoint, looks for it elsewhere, or loads it into other "
    "objects than it trains.",
    advice="Load the checkpoint into the model and the optimizer before the loop. If your script resumes only with "
    "a flag, give check-resume that command with --then.",
    cures=(
        (
            "lightning",
            "Call trainer.fit(model, ckpt_path=PATH). load_from_checkpoint returns a new model, and brings "
            "back only its weights. If another command resumes, give it with --then.",
        ),
        (
            "transformers",
            "Call trainer.train(resume_from_checkpoint=True), or with the folder. If another command "
            "resumes, give it with --then.",
        ),
        (
            "accelerate",
            "Call accelerator.load_state(PATH) after accelerator.prepare. If another command resumes, give "
            "it with --then.",
        ),
        (
            "deepspeed",
            "Call engine.load_checkpoint(FOLDER) on every rank. It only logs a warning if the folder has no "
            "file named latest. If another command resumes, give it with --then.",
        ),
        (
            "torch.distributed.checkpoint",
            "Fill the dicts of get_state_dict with dcp.load, and pass them to set_state_dict. If another "
            "command resumes, give it with --then.",
        ),
    ),
)
