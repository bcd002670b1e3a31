from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="load-matches-no-key",
    title="load_state_dict with strict=False loads nothing",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="No key fits, so the model keeps the weights that it had. DDP puts `module.` before every key, and "
    "torch.compile `_orig_mod.`.",
    trigger="A state dict of a wrapped or compiled model is loaded into the bare one with strict=False, or the "
    "other way round.",
    advice="Save the bare model, or strip both prefixes from the keys. Then load with strict=True, or assert on "
    "the missing_keys that the call returns.",
    links=("https://github.com/FareedKhan-dev/train-llm-from-scratch/pull/37",),
)
