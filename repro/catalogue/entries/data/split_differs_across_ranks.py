from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="split-differs-across-ranks",
    title="each rank makes its own split of the dataset",
    topic=Topic.DATA,
    symptom=Verdict.MISMATCH,
    cause="A sampler deals out positions, and trusts every rank to hold the same sample at each. Otherwise samples "
    "come twice or never, and those that one rank holds out for validation are trained on by another.",
    trigger="random_split, train_test_split or a shuffle under a seed that differs between ranks or was never set; a "
    "list of files that comes from a set.",
    advice="Make the split from one seed on every rank, as in random_split(data, sizes, "
    "generator=torch.Generator().manual_seed(0)), and sort what comes from a set or a folder.",
    links=("https://github.com/Lightning-AI/pytorch-lightning/issues/7728",),
)
