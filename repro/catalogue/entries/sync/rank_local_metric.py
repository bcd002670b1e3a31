from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="rank-local-metric",
    title="a metric that differs between ranks decides about stopping, the schedule or the best checkpoint",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="Each rank evaluates its own share of the samples. Unless the results are combined, training stops, slows "
    "down or keeps a checkpoint at other times than in one process, and ranks that decide differently may hang.",
    trigger="EarlyStopping, ModelCheckpoint or ReduceLROnPlateau on a value that was logged without sync_dist=True, or "
    "never all-reduced.",
    advice="Combine the metric over all ranks before anything decides by it: all-reduce it, or in Lightning log it "
    "with sync_dist=True.",
    links=("https://github.com/asteroid-team/asteroid/issues/674",),
)
