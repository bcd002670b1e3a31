from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="resume-loses-weights",
    title="weights or buffers do not come back after a resume",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="Training goes on from other values than it had reached.",
    trigger="The checkpoint leaves them out, holds another moment or precision, or is loaded on some ranks only; or "
    "the script initialises them after it has loaded.",
    advice="Save model.state_dict() in full precision, and load it on every rank, with strict=True, after all "
    "initialisation. A buffer with persistent=False and a frozen layer that starts at random must be saved "
    "too.",
    cures=(
        (
            "lightning",
            "Keep these tensors in the module's state_dict, and do not initialise them in a hook that runs "
            "after the restore, such as on_train_start.",
        ),
        (
            "accelerate",
            "Pass the model through accelerator.prepare before load_state, and do not initialise it "
            "afterwards. save_state keeps only what is in its state_dict.",
        ),
        (
            "deepspeed",
            "Call engine.load_checkpoint on every rank, with load_module_strict=True. Weights that are loaded "
            "into engine.module alone are overwritten by ZeRO's master copy.",
        ),
        (
            "torch.distributed.checkpoint",
            "Save and load the dict of get_model_state_dict on every rank, without allow_partial_load, and "
            "pass it to set_model_state_dict. Give the stages of a pipeline different keys: of equal keys, "
            "only one is saved.",
        ),
    ),
)
