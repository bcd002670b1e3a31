"""Each fault gets a verdict that names the rank and the cause, and the next job runs as if nothing had happened."""

import ctypes
import os
import signal
import threading
import time

import psutil
import pytest

from repro.core.errors import BadInput
from repro.core.outcome import Ending, Verdict
from repro.launch.launcher import Launcher


def sum_of_ranks():
    import torch
    import torch.distributed as dist

    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    return int(total)


class UnpicklableError(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


def raise_(error):
    raise error


def tear_down_then_raise():
    import torch.distributed as dist

    try:
        raise ValueError("boom")
    finally:
        dist.destroy_process_group()
        time.sleep(0.05)


FAULTS = {
    "exception": (lambda: raise_(ValueError("boom")), Verdict.CRASH, "ValueError: boom"),
    "exception_after_teardown": (tear_down_then_raise, Verdict.CRASH, "ValueError: boom"),
    "unpicklable_exception": (lambda: raise_(UnpicklableError()), Verdict.CRASH, "UnpicklableError: holds a lock"),
    "sys_exit": (lambda: raise_(SystemExit(0)), Verdict.CRASH, "SystemExit: 0"),
    "os_exit": (lambda: os._exit(0), Verdict.CRASH, "exited with status 0"),
    "sigsegv": (lambda: ctypes.string_at(0), Verdict.CRASH, "killed by SIGSEGV at test_faults.py"),
    "sigabrt": (os.abort, Verdict.CRASH, "killed by SIGABRT at test_faults.py"),
    "sigkill": (lambda: os.kill(os.getpid(), signal.SIGKILL), Verdict.CRASH, "killed by SIGKILL"),
    "sigstop": (lambda: os.kill(os.getpid(), signal.SIGSTOP), Verdict.HANG, "stopped by SIGSTOP at test_faults.py"),
}


def fail_on(culprit, fault):
    import torch.distributed as dist

    dist.barrier()
    if dist.get_rank() == culprit:
        FAULTS[fault][0]()
    return sum_of_ranks()


class FailsBeforeRendezvous:
    """An argument that cannot be loaded on one rank."""

    def __init__(self, culprit):
        self.culprit = culprit

    def __reduce__(self):
        return load_or_fail, (self.culprit,)


def load_or_fail(culprit):
    if int(os.environ["RANK"]) == culprit:
        raise ImportError("no such module here")


def return_a_lock_on(culprit):
    return threading.Lock() if int(os.environ["RANK"]) == culprit else None


def mismatch_on(culprit):
    import torch
    import torch.distributed as dist

    dist.barrier()
    if dist.get_rank() == culprit:
        dist.broadcast(torch.zeros(1), (culprit + 1) % dist.get_world_size())
    else:
        sum_of_ranks()


def flood_then_fail_on(culprit):
    if int(os.environ["RANK"]) == culprit:
        print("first words")
        for _ in range(100):
            os.write(1, b"x" * 1_000_000 + b"\n")
        print("last words")
        raise ValueError("drowned")
    sum_of_ranks()


def case(name, culprit):
    """The call, the launch options, and the verdict and cause that it must get."""
    if name in FAULTS:
        return (fail_on, culprit, name), {}, *FAULTS[name][1:]
    return {
        "before_rendezvous": ((print, FailsBeforeRendezvous(culprit)), {}, Verdict.CRASH, "ImportError: no such"),
        "unpicklable_result": ((return_a_lock_on, culprit), {}, Verdict.CRASH, "result cannot be pickled"),
        "flood": ((flood_then_fail_on, culprit), {}, Verdict.CRASH, "ValueError: drowned"),
        "mismatched_collectives": (
            (mismatch_on, culprit),
            {"world_size": 3, "timeout": 2},
            Verdict.HANG,
            f"mismatched collectives: rank {culprit} waits in broadcast at test_faults.py",
        ),
    }[name]


@pytest.mark.parametrize("runs", [2, pytest.param(100, marks=pytest.mark.soak)])
@pytest.mark.parametrize(
    "name", [*FAULTS, "before_rendezvous", "unpicklable_result", "flood", "mismatched_collectives"]
)
def test_the_failing_rank_is_blamed_and_the_next_job_is_unharmed(launcher, name, runs):
    for run in range(runs):
        call, options, verdict, cause = case(name, run % 2)
        attempt = launcher.run(*call, backend="gloo", **options).failed()
        assert (attempt.verdict, attempt.failures[0].rank) == (verdict, run % 2), attempt.failures
        assert cause in attempt.reason
    assert launcher.run(sum_of_ranks, backend="gloo").values() == [1, 1]


def test_a_flood_keeps_its_start_and_its_end(launcher):
    output = launcher.run(flood_then_fail_on, 1, backend="gloo").reports[1].stdout
    assert "first words\n" in output[:500]
    assert output.endswith("last words\n")
    assert "bytes of output left out" in output
    assert len(output) < 600_000


def sleep_on(culprit):
    if int(os.environ["RANK"]) == culprit:
        time.sleep(600)
    sum_of_ranks()


def test_a_hang_blames_the_rank_that_never_arrives_and_shows_every_stack(launcher):
    failures = launcher.run(sleep_on, 1, timeout=3, backend="gloo").failures
    assert [(failure.rank, failure.ending) for failure in failures] == [(1, Ending.STUCK), (0, Ending.WAITING)]
    assert "time.sleep(600)" in failures[0].traceback
    assert "dist.all_reduce(total)" in failures[1].traceback


def test_a_rank_that_skips_a_collective_is_blamed(launcher):
    attempt = launcher.run(lambda: os.environ["RANK"] == "1" or sum_of_ranks(), timeout=3, backend="gloo").failed()
    assert attempt.failures[0].rank == 1
    assert "mismatched collectives: rank 1 has returned, while rank 0 waits in all_reduce" in attempt.reason


def reduce_different_sizes():
    import torch
    import torch.distributed as dist

    dist.all_reduce(torch.zeros(100 + 900 * dist.get_rank()))


def test_collectives_of_different_sizes_are_named_as_the_cause(launcher):
    attempt = launcher.run(reduce_different_sizes, timeout=20, backend="gloo").failed()
    assert attempt.verdict is Verdict.CRASH
    assert "mismatched collectives" in attempt.reason


def test_a_function_that_cannot_be_pickled_is_refused_by_name(launcher):
    lock = threading.Lock()

    def holds_a_lock():
        return lock.locked()

    with pytest.raises(BadInput, match=r"holds_a_lock or its arguments cannot be pickled"):
        launcher.run(holds_a_lock)


def kill_the_server(notes):
    import torch.distributed as dist

    (notes / str(os.getpid())).touch()
    dist.barrier()
    if dist.get_rank() == 0:
        os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.suites
def test_the_death_of_the_server_is_reported_and_survived(tmp_path):
    with Launcher("gloo") as launcher:
        attempt = launcher.run(kill_the_server, tmp_path).failed()
        assert attempt.verdict is Verdict.CRASH
        assert "the fork server died" in attempt.reason
        server = launcher.run(os.getppid).values()[0]
        assert [running(int(note.name)) for note in tmp_path.iterdir()] == [False, False]

        os.kill(server, signal.SIGKILL)  # between jobs, it costs no verdict
        assert launcher.run(sum_of_ranks).values() == [1, 1]
