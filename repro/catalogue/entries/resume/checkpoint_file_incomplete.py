from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="checkpoint-file-incomplete",
    title="a checkpoint file is incomplete",
    topic=Topic.RESUME,
    symptom=Verdict.CRASH,
    cause="torch.save writes an archive with its index last, and this file lacks the index or a part that it lists.",
    trigger="A save or download that was cut short, a full disk, several ranks writing one path, or a rank that reads "
    "while another still writes.",
    advice="Fetch the file again or use an earlier one. Save on rank 0 only, to a temporary name that is then "
    "renamed, and call dist.barrier() before any rank loads it.",
    links=(
        "https://github.com/sml2h3/dddd_trainer/issues/36",
        "https://github.com/togethercomputer/OpenChatKit/issues/58",
    ),
    signatures=(
        r"failed reading zip archive: failed finding central directory",
        r"PytorchStreamReader failed reading file \S+ file read failed",
    ),
)
