"""The supervisor's decisions, on a clock that only listening moves."""

import pytest

from repro.launch import supervisor
from repro.launch.supervisor import News, Stop, supervise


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
        ([News()], Stop.TIMED_OUT, 5),
        ([News(), News(Stop.EXITED)], Stop.EXITED, 1),
        ([News(progress=step) for step in range(8)], Stop.TIMED_OUT, 12),
        ([News(), News(Stop.FAILED, 2)], Stop.FAILED, 3),
        ([News(Stop.FAILED, 4), News(Stop.FAILED, 1)], Stop.FAILED, 2),
        ([News(Stop.FAILED, 4), News(Stop.EXITED)], Stop.EXITED, 1),
        ([News(Stop.FAILED, 2), News()], Stop.TIMED_OUT, 5),
    ],
    ids=["idle", "exit", "progress", "grace", "cause_found", "all_gone", "recovered"],
)
def test_when_the_watching_stops(monkeypatch, script, stop, seconds):
    processes = Scripted(script)
    monkeypatch.setattr(supervisor, "time", type("Clock", (), {"monotonic": lambda: processes.now}))
    assert (supervise(processes, timeout=5), processes.now) == (stop, seconds)
