from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="gradient-norm-overcounted",
    title="the norm of gradients that are already synced is all-reduced",
    topic=Topic.SYNC,
    symptom=Verdict.MISMATCH,
    cause="After the sync, every replica holds the same gradient. Adding their norms up counts it once for each, so "
    "the clip is tighter than in one process, and tightens with every rank.",
    trigger="A clipping function for sharded gradients, used under DDP or across the replicas of HSDP.",
    advice="Clip by the local norm, with no all_reduce, or call torch.nn.utils.clip_grad_norm_. Sum squared norms only "
    "over ranks that hold different shards.",
    links=("https://github.com/modelscope/twinkle/pull/290",),
)
