from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="buffer-broadcast-inplace",
    title="a second forward overwrites buffers that the first one's backward needs",
    topic=Topic.DDP,
    symptom=Verdict.CRASH,
    cause="Each forward through DDP broadcasts the buffers in place. BatchNorm saved its statistics in the first "
    "forward, and its backward finds them changed.",
    trigger="Two forwards through one DDP wrapper before a backward, with BatchNorm, on older torch. 2.13 does not "
    "have it.",
    advice="Pass broadcast_buffers=False to DDP, or join the two inputs into one forward.",
    links=("https://github.com/pytorch/pytorch/issues/175024",),
    signatures=(r"modified by an inplace operation: \[torch\.[\w.]+ \[\d+\]\] is at version",),
    clues=(r"broadcast_buffers|[Bb]atch_?[Nn]orm",),
    no_diff="it was fixed upstream, and torch 2.13 does not have it",
)
