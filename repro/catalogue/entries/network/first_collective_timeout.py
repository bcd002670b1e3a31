from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="first-collective-timeout",
    title="the first collective timed out",
    topic=Topic.NETWORK,
    symptom=Verdict.HANG,
    or_else=(Verdict.CRASH,),
    cause="The group never completed a collective: a rank did not arrive in time, or the GPUs cannot exchange data. "
    "If DDP then reports a rank with 0 params, it has read a result that was never filled in, and the models "
    "may well be equal.",
    trigger="One rank still loads or prepares data, or is in another collective; or PCIe ACS or the IOMMU blocks "
    "transfers between GPUs.",
    advice="Print a line on every rank just before the call. If one is late, do its work beforehand or raise the "
    "timeout of init_process_group. If all arrive, try NCCL_P2P_DISABLE=1, and if that cures it turn off ACS "
    "or the IOMMU; between nodes, check NCCL_SOCKET_IFNAME.",
    links=(
        "https://github.com/NVIDIA/nccl/issues/631",
        "https://github.com/huggingface/transformers/issues/26724",
        "https://github.com/Kent0n-Li/ChatDoctor/issues/49",
    ),
    signatures=(
        r"collective operation timeout: WorkNCCL\(SeqNum=1,",
        r"while rank \d+ has inconsistent 0 params",
        r"ncclUniqueId from \[0\].{0,120} got error: (Socket Timeout|Timeout waiting|wait timeout)",
    ),
    clues=(r"WorkNCCL\(SeqNum=1,|inconsistent 0 params|ncclUniqueId",),
    overrules=("models-differ-across-ranks",),
)
