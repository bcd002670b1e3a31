from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="resume-loses-average",
    title="a moving average or a teacher does not come back after a resume",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="The average or the teacher starts again from other weights, so evaluation or the loss uses a model that "
    "the unbroken run never had.",
    trigger="A second model or a dict of tensors is left out of the checkpoint, is saved before its update, or is "
    "copied from the model after the load; or the count behind its decay is lost.",
    advice="Save its state_dict, with any count of updates, after its update of that step. Load it after you have "
    "built it.",
    cures=(
        (
            "lightning",
            "Give its callback state_dict and load_state_dict, or make it a submodule of the "
            "LightningModule. Do not build it anew in on_train_start.",
        ),
        (
            "transformers",
            "Save it in a callback's on_save and load it in on_train_begin, or make it a submodule of the model.",
        ),
        (
            "accelerate",
            "Give it state_dict and load_state_dict, and call accelerator.register_for_checkpointing on it.",
        ),
        (
            "deepspeed",
            "Put its state_dict into save_checkpoint's client_state, and load it from what load_checkpoint returns.",
        ),
    ),
)
