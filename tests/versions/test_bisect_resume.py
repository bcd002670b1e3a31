"""A search that is stopped, and run again."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from toy_releases import TEST, ends, running


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_search_resumes(publish, search, interruption):
    log = "import os, time\ndef log(): print(VERSION, file=open('ran', 'a'), flush=True)\n"
    waits = """
def work():
    log()
    if not os.path.exists("waiting"):
        print(os.getpid(), file=open("draft", "w"), flush=True)
        os.rename("draft", "waiting")
        time.sleep(120)
"""
    good, bad = f"{log}def work(): log()", f"{log}def work(): log(); 1 / 0"
    publish([good, good, log + waits, good, bad])
    arguments = ["bisect", "toy", "--good", "1.0", "--bad", "1.4", *TEST]
    with subprocess.Popen(
        [sys.executable, "-m", "repro", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell job ignores it
    ) as first:
        while not Path("waiting").exists():
            assert first.poll() is None
            time.sleep(0.05)
        first.send_signal(interruption)
        said = first.communicate()[1]
    waiter = int(Path("waiting").read_text())
    if interruption == signal.SIGKILL:
        os.kill(waiter, signal.SIGKILL)
    else:
        assert (first.returncode, running(waiter)) == (130, False)
        assert "run the same command to resume" in said
    ran = search("1.0", "1.4")
    assert ends(ran) == (0, "boundary", "1.3", "1.4")
    assert Path("ran").read_text().split() == ["1.4", "1.0", "1.2", "1.2", "1.3", "1.3", "1.4"]


def test_a_finished_search_is_not_reused(publish, search):
    publish("gg")
    test = ("--", "python", "-c", "import toy, os; assert not os.path.exists(toy.VERSION)")
    assert search("1.0", "1.1", test=test).status == 1
    Path("1.1").touch()
    assert ends(search("1.0", "1.1", test=test)) == (0, "boundary", "1.0", "1.1")


def test_an_outage_stops_the_search_and_is_not_taken_for_a_skip(index, publish, search):
    wheels = publish("ggb")
    index.status[wheels[1].name] = 503
    ran = search("1.0", "1.2")
    assert ran.status == 3
    assert "cannot reach the package index" in ran.err
    index.status.clear()
    ran = search("1.0", "1.2")
    assert ends(ran) == (0, "boundary", "1.1", "1.2")
    assert "toy 1.0 (from before the interruption): good" in ran.err


def test_a_run_that_fills_the_disk_is_not_bad(publish, search):
    publish(["g", "def work(): open('/dev/full', 'wb', 0).write(b'x')"])
    ran = search("1.0", "1.1")
    assert ran.status == 3
    assert "the disk is full" in ran.err
