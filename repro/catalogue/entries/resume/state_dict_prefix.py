from ....core.outcome import Verdict
from ...entry import Bug, Topic

_PREFIXED = r'key\(s\) in state_dict: "(module|_orig_mod)\.'

BUG = Bug(
    id="state-dict-prefix",
    title="a checkpoint's keys differ by a wrapper's prefix",
    topic=Topic.RESUME,
    symptom=Verdict.CRASH,
    cause="DDP puts `module.` before every key of a state dict, and torch.compile `_orig_mod.`.",
    trigger="A checkpoint is saved from the wrapper and loaded into the bare model, or the other way round.",
    advice="Save and load the bare model: model.module.state_dict(). Strip the prefix from an existing file with "
    "torch.nn.modules.utils.consume_prefix_in_state_dict_if_present. strict=False would hide the error and "
    "load nothing.",
    links=("https://github.com/pytorch/pytorch/issues/3805", "https://github.com/AlmondGod/tinyworlds/pull/13"),
    # The prefix is on one side only. Keys that have it on both sides differ for another reason.
    signatures=(
        rf"Missing {_PREFIXED}(?!.*Unexpected {_PREFIXED}).*Unexpected key",
        rf"^(?!.*Missing {_PREFIXED}).*Unexpected {_PREFIXED}",
    ),
)
