from ....core.outcome import Verdict
from ...entry import Bug, Detail, Topic

BUG = Bug(
    id="collective-shapes-differ",
    title="ranks pass tensors of different shapes to one collective",
    topic=Topic.COLLECTIVES,
    symptom=Verdict.HANG,
    or_else=(Verdict.CRASH,),
    cause="The ranks called the same kind of collective, but it needs tensors of one shape on all of them.",
    trigger="Gathering a last batch that is shorter on one rank, sequences padded to each rank's own length, or a "
    "varying number of detections.",
    advice="Gather the sizes first, pad each tensor to the largest and trim afterwards, or use all_gather_object. For "
    "batches, drop_last=True keeps the sizes equal. If the shapes are unrelated, the ranks are at different "
    "calls.",
    links=("https://github.com/aurekaresearch/OpenDDE/issues/23", "https://github.com/NVIDIA/nccl/issues/1417"),
    signatures=(
        r"Detected mismatch between collectives on ranks.{0,80}?"
        r"Print\((SequenceNumber=\d+, |)OpType=(\w+), TensorShape=(\[[\d, ]*\])"
        r".*but Rank \d+ is running collective: CollectiveFingerPrint\(\1OpType=\2, TensorShape=(?!\3)",
    ),
    detail=Detail(
        r"Rank (\d+) is running.*?OpType=(\w+), TensorShape=(\[.*?\]).*?but Rank (\d+).*?TensorShape=(\[.*?\])",
        r"in \2, rank \1 has shape \3 and rank \4 has shape \5",
    ),
    overrules=("collective-mismatch",),
)
