from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="evaluation-padded",
    title="an evaluation counts some samples twice",
    topic=Topic.DATA,
    symptom=Verdict.MISMATCH,
    cause="DistributedSampler repeats samples until every rank has as many, so metrics depend on the ranks' number.",
    trigger="A DistributedSampler, your own or Lightning's, over a validation set that the ranks do not divide.",
    advice="Unless you drop the padding after gathering the results, shard without it, as with sampler=range(rank, "
    "len(data), world_size), and call the model without its DDP wrapper. Or report from one device.",
    links=("https://github.com/roboflow/rf-detr/issues/1507",),
)
