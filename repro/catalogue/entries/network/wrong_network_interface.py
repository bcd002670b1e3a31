from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="wrong-network-interface",
    title="NCCL or gloo uses a network interface that the other ranks cannot reach",
    topic=Topic.NETWORK,
    symptom=Verdict.CRASH,
    cause="After the rendezvous the ranks connect to each other, on an interface that each chooses for itself.",
    trigger="A Docker bridge, a VPN or loopback is chosen, or the interface that was named does not exist on this "
    "node. A firewall between the nodes looks the same.",
    advice="Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME on each node to the interface that reaches the others, "
    "which `ip route get OTHER_NODE` names. NCCL_DEBUG=INFO shows NCCL's choice.",
    links=("https://github.com/NVIDIA/nccl/issues/697", "https://github.com/aws-samples/aws-do-eks/pull/69"),
    signatures=(
        r"Bootstrap : no socket interface found",
        r"(socket(Start|Poll)Connect|WARN (Call to c|C)onnect).{0,120}"
        r"(No route to host|Network is unreachable|Connection timed out|Software caused connection abort)",
        r"ncclSocketInit: connecting to address.{0,80} is neither AF_INET",
        r"Gloo connectFullMesh failed(?!.*Connection (closed|reset) by peer)",
        r"ifa != nullptr.{0,80}Unable to find address for",
    ),
)
