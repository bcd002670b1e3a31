from ....core.outcome import Verdict
from ...entry import Bug, Detail, Topic

BUG = Bug(
    id="ranks-missing-at-start",
    title="the ranks that arrive are not the number that was announced",
    topic=Topic.LAUNCH,
    symptom=Verdict.HANG,
    cause="Making a process group waits for exactly world_size ranks, and timed out.",
    trigger="A node that is late or has failed, a world size or --nnodes that differs from what was started, or "
    "new_group on some ranks only. Too many ranks mean two launchers, or a store left from another job.",
    advice="Make world_size equal the number of processes, start each node with the same --nnodes and --rdzv-id, and "
    "call new_group on every rank. For a slow start, raise the timeout of init_process_group.",
    links=(
        "https://github.com/facebookresearch/pytext/pull/1567",
        "https://github.com/tczhangzhi/pytorch-distributed/issues/18",
    ),
    signatures=(
        r"Timed out after \d+ seconds waiting for clients",
        r"Timed out initializing process group in store based barrier",
        r"RendezvousTimeoutError(:|\s|$)(?!\()",
    ),
    detail=Detail(r"(\d+)/(\d+) clients joined", r"\1 of \2 joined"),
)
