from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="rank-local-learning-rate",
    title="the learning rate differs between ranks",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="DDP syncs gradients and never weights. With different learning rates, equal gradients move the copies "
    "apart.",
    trigger="A schedule driven by a rank's own loss, clock or progress, or a scheduler that only one rank steps.",
    advice="All-reduce the value that drives the schedule, and step the scheduler on every rank.",
    links=("https://github.com/karpathy/nanochat/pull/857",),
)
