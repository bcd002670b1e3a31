from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="port-in-use",
    title="the rendezvous port is taken",
    topic=Topic.LAUNCH,
    symptom=Verdict.CRASH,
    cause="The first node listens on one port for the other ranks, 29500 by default, and another process already "
    "holds it.",
    trigger="A second job on the same machine, ranks left over from an earlier job, or a script that starts its own "
    "ranks under torchrun.",
    advice="Give each job its own port with torchrun --master-port 29501 (accelerate: --main_process_port), or on one "
    "node let torchrun --standalone choose. End any leftover ranks.",
    links=("https://github.com/meta-pytorch/torchtune/issues/392", "https://github.com/pytorch/pytorch/issues/126510"),
    signatures=(
        r"(?<!\[c10d\] )The server socket has failed to listen on any local network address.*(?i:already in use|10048)",
        r"RuntimeError: Address already in use",
    ),
)
