from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="locked-memory-limit",
    title="InfiniBand cannot pin memory",
    topic=Topic.NETWORK,
    symptom=Verdict.CRASH,
    cause="NCCL registers its buffers with the network card, which counts against the process's limit on locked "
    "memory.",
    trigger="A small `ulimit -l` in the job, which may differ from that of a login shell.",
    advice="Set `ulimit -l unlimited` for the ranks: memlock in /etc/security/limits.conf, or docker run --ulimit "
    "memlock=-1.",
    links=("https://github.com/NVIDIA/nccl-tests/issues/206",),
    signatures=(r"Call to ibv_(reg_mr\w*|create_[cq][qp]) failed with error Cannot allocate memory",),
)
