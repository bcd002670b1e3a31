from ...core.outcome import Verdict
from ..entry import Bug

BUG = Bug(
    id="sparse-gradient-shared",
    title="a branch that is added to a sparse embedding gets its gradient divided by the ranks",
    symptom=Verdict.MISMATCH,
    cause="DDP divides a sparse gradient by the world size in place. Its values can share their memory with the "
    "gradient that another branch has yet to use, which is then divided twice.",
    trigger="The output of nn.Embedding(sparse=True) is added to that of another trained layer, under DDP.",
    advice="Give the sparse embedding a gradient of its own, as in other + table(ids) * 1.0, or use sparse=False.",
    links=("https://github.com/pytorch/pytorch/pull/34904",),
)
