"""A job hangs only when all its ranks wait in collectives. A slow one gets its time."""

import _thread
import itertools
import sys
import threading
from types import SimpleNamespace

import pytest

from repro.check import stalls
from repro.check.probes import journal
from repro.core.events.process import Frame, Heartbeat, Place, Status

TIMEOUT = 600
BARRIER = "/site-packages/torch/distributed/distributed_c10d.py", "barrier"
BACKWARD = "/site-packages/torch/autograd/graph.py", "_engine_run_backward"
SAVING = "/site-packages/torch/distributed/checkpoint/filesystem.py", "write_data"
UPLOAD = "train.py", "upload"


def watch(monkeypatch, stacks, device="cpu", busy=False, missing=False):
    """The second at which the job is called a hang, or what it is once the timeout has run out."""
    running = [Heartbeat(Status(device=device), Place((Frame(file, 1, function),))) for file, function in stacks]
    detector = stalls.StallDetector(TIMEOUT)
    for second in range(TIMEOUT):
        monkeypatch.setattr(stalls.time, "monotonic", itertools.repeat(second).__next__)
        if detector.stalled(running, second * busy, len(running), missing, cut_off=False):
            return second
    return "stuck" if detector.stuck else "slow"


@pytest.mark.parametrize(
    ("stacks", "job", "expected"),
    [
        ([BARRIER, BACKWARD], {}, 9),
        ([BARRIER, BACKWARD], {"device": "cuda"}, 121),
        ([BARRIER, BARRIER], {"busy": True}, "stuck"),
        ([BARRIER, BACKWARD], {"busy": True}, "slow"),
        ([BARRIER, BACKWARD], {"device": "cuda", "busy": True}, "slow"),
        ([BARRIER, UPLOAD], {}, "slow"),
        ([BARRIER, UPLOAD], {"device": "cuda"}, "slow"),
        ([BARRIER, SAVING], {}, "slow"),
        ([BARRIER], {"missing": True}, "slow"),
    ],
)
def test_only_a_wait_that_nothing_can_end_is_a_hang(monkeypatch, stacks, job, expected):
    assert watch(monkeypatch, stacks, **job) == expected


def test_a_backward_that_works_on_autograds_own_thread_is_no_wait(monkeypatch):
    known = [SimpleNamespace(ident=thread) for thread in sys._current_frames()]  # xdist's are unknown to it too
    monkeypatch.setattr(threading, "enumerate", lambda: known)
    began, done, seen = threading.Event(), threading.Event(), []

    def compile_a_kernel():
        began.set()
        done.wait()

    scope = {"look": lambda: seen.append(journal._current_place(threading.get_ident()))}
    scope["look"].__code__ = scope["look"].__code__.replace(co_filename=journal.__file__)  # ours, so it is left out
    exec(compile("def backward(): look()", BACKWARD[0], "exec"), scope)
    scope["backward"]()
    _thread.start_new_thread(compile_a_kernel, ())  # like autograd's, it is unknown to ``threading``
    began.wait()
    scope["backward"]()
    done.set()
    assert [bool(place.collective) for place in seen] == [True, False]
    assert "compile_a_kernel" in seen[1].text
