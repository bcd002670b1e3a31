from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="models-differ-across-ranks",
    title="the ranks build different models",
    topic=Topic.DDP,
    symptom=Verdict.CRASH,
    cause="DDP's constructor checks that every rank has parameters of the same number and shapes. A rank that is in "
    "another collective at that moment fails the check too.",
    trigger="A size that comes from a rank's own data, such as a vocabulary or a number of classes, or layers frozen "
    "on some ranks only.",
    advice="Build the model from the same values on every rank: compute them on rank 0 and broadcast them.",
    signatures=(
        r"DDP expects same model across all ranks",
        r"appears not to match (sizes|strides) of the same param in process 0",
    ),
)
