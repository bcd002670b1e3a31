from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="loss-depends-on-split",
    title="the gradient depends on which rank gets which sample",
    topic=Topic.DATA,
    symptom=Verdict.MISMATCH,
    cause="One process sees only the global batch. Here the same samples, dealt to the ranks in another way, give "
    "another gradient, so training changes with the number of ranks.",
    trigger="Labels that point at the wrong rows of a gathered tensor; statistics that are put together wrongly from "
    "each rank's; or negatives, a normalisation or a ratio that are taken over one rank's batch.",
    advice="Compute what compares samples over the global batch: gather or all-reduce it with autograd. If each rank "
    "is meant to use its own batch, pass --allow loss-depends-on-split.",
    links=("https://github.com/huggingface/sentence-transformers/pull/3453",),
)
