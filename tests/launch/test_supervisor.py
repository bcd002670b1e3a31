"""The supervisor's decisions, on a clock that only listening moves."""

import pytest

from repro.launch import supervisor
from repro.launch.supervisor import JobStatus, Stop, supervise


class Scripted:
    """Each second has the news that the script gives it, and the last stands for ever."""

    def __init__(self, script):
        self.script, self.now = script, 0

    def listen(self, seconds):
        self.now += min(seconds, 1)
        return self.script[min(int(self.now), len(self.script) - 1)]


@pytest.mark.parametrize(
    ("script", "stop", "seconds"),
    [
        ([JobStatus()], Stop.TIMED_OUT, 5),
        ([JobStatus(), JobStatus(Stop.EXITED)], Stop.EXITED, 1),
        ([JobStatus(progress=step) for step in range(8)], Stop.TIMED_OUT, 12),
        ([JobStatus(), JobStatus(Stop.FAILED, 2)], Stop.FAILED, 3),
        ([JobStatus(Stop.FAILED, 4), JobStatus(Stop.FAILED, 1)], Stop.FAILED, 2),
        ([JobStatus(Stop.FAILED, 4), JobStatus(Stop.EXITED)], Stop.EXITED, 1),
        ([JobStatus(Stop.FAILED, 2), JobStatus()], Stop.TIMED_OUT, 5),
    ],
    ids=["idle", "exit", "progress", "grace", "cause_found", "all_gone", "recovered"],
)
def test_when_the_watching_stops(monkeypatch, script, stop, seconds):
    processes = Scripted(script)
    monkeypatch.setattr(supervisor, "time", type("Clock", (), {"monotonic": lambda: processes.now}))
    assert (supervise(processes, timeout=5), processes.now) == (stop, seconds)
