from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="rendezvous-unreachable",
    title="a rank cannot reach the first node",
    topic=Topic.LAUNCH,
    symptom=Verdict.HANG,
    cause="Every rank connects to a store on the first node, and nothing answered at that address and port.",
    trigger="A wrong address, a host name that resolves to loopback, a closed port, or a first node that has not "
    "started or has already failed.",
    advice="Read the first node's log. Then give every node the same --rdzv-endpoint (or MASTER_ADDR and "
    "MASTER_PORT): a host name that all of them, the first included, resolve to its real address, and an open "
    "port. On one node, use torchrun --standalone.",
    links=("https://github.com/pytorch/pytorch/issues/69197", "https://github.com/pytorch/pytorch/issues/79388"),
    signatures=(
        r"The client socket has timed out after \d+m?s while trying to connect",
        r"The client socket has failed to connect to any network address",
        r"RendezvousConnectionError: The connection to the C10d store has failed",
        r"RuntimeError: connect\(\) timed out",
    ),
)
