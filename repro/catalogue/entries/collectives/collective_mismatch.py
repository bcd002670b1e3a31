from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="collective-mismatch",
    title="ranks call different collectives",
    topic=Topic.COLLECTIVES,
    symptom=Verdict.HANG,
    cause="A collective returns only when every rank has called it, in the same order and with tensors of the same "
    "size.",
    trigger="A collective, a synced log call or a save under a condition that holds on some ranks only. A rank that is "
    "stuck or very slow looks the same to the others.",
    advice="Call each collective on every rank: move it out of `if rank == 0`, and all-reduce any value that decides "
    "whether it runs. If a rank is only slow, as in a long save or evaluation, raise the timeout of "
    "init_process_group.",
    signatures=(
        r"Timed out waiting \d+ms for (recv|send) operation",
        r"Watchdog caught collective operation timeout",
        r"op\.preamble\.length <= op\.nbytes",
        r"Detected mismatch between collectives on ranks",
        r"mismatched collectives, its .* has another size on a peer",
        r"failed to pass monitoredBarrier",
    ),
)
