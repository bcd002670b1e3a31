"""What check promises beside its verdict: no process left, and clear refusals."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_no_rank_outlives_the_command(ending, forked, scripts, work, tmp_path):
    command = [Path(sys.executable).with_name("ddp-repro"), "check", "--steps", "100000", "--", *forked]
    (work / "train.py").write_text((scripts / "slips.py").read_text().replace("range(2)", "range(10**6)"))
    checking = psutil.Popen([*command, "train.py", "none"], cwd=work, env={**os.environ, "TMPDIR": str(tmp_path)})
    try:
        deadline = time.monotonic() + 120
        while len(list(tmp_path.glob("ddp-*/*.trace"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.1)
        job = checking.children(recursive=True)
    finally:
        checking.send_signal(ending)
        checking.wait(60)
    assert len(job) == 4  # the supervisor, the launcher and two ranks
    _, alive = psutil.wait_procs(job, timeout=20)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert ending == signal.SIGKILL or not list(tmp_path.glob("ddp-*"))


def test_an_endless_script_that_is_not_distributed_is_stopped(check, work):
    (work / "train.py").write_text(
        "import torch\nnet = torch.nn.Linear(2, 2)\noptimizer = torch.optim.SGD(net.parameters(), lr=0.1)\n"
        "while True:\n    net(torch.ones(2)).sum().backward()\n    optimizer.step()\n"
    )
    result = check(sys.executable, "train.py")
    assert (result.status, result.verdict) == (3, "inconclusive")
    assert "not distributed" in result.reason


def test_a_job_that_never_starts_times_out(check):
    result = check("sleep", "600", options=["--timeout", "1"])
    assert (result.status, result.verdict) == (3, "inconclusive")
    assert "raise --timeout" in result.reason


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", sys.executable, "absent.py"], "absent.py does not exist"),
        (["--", sys.executable, "-m", "absent"], "absent does not exist"),
        (["--", "no-such-launcher", "train.py"], "'no-such-launcher' does not exist"),
        (["--", sys.executable, "-I", "train.py"], "ignores PYTHONPATH"),
        ([], "no launch command"),
        (["--steps", "0", "--", "true"], "1 or more"),
        (["--timeout", "nan", "--", "true"], "seconds above 0"),
    ],
)
def test_bad_input_is_refused(arguments, message, ddp_repro):
    done = ddp_repro("check", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_script_that_torchrun_cannot_find_is_refused(ddp_repro, torchrun):
    done = ddp_repro("check", "--", *torchrun, "absent.py")
    assert done.returncode == 2
    assert "absent.py does not exist" in done.stderr


@pytest.mark.suites
def test_all_three_commands_work_on_a_script_named_repro(ddp_repro, torchrun, scripts, work, monkeypatch):
    # gloo can abort a Python that exits straight after a collective.
    source = (scripts / "cases" / "static_graph_changes.py").read_text()
    (work / "repro.py").write_text(source + "__import__('time').sleep(1)\n")
    monkeypatch.setenv("PYTHONPATH", ".")
    checked = ddp_repro("check", "--html", "page.html", "--", *torchrun, "repro.py")
    assert checked.returncode == 1
    assert "cause       repro.py:" in checked.stdout
    assert "verified: with the fix for static-graph-changed" in checked.stdout
    assert max(len(line) for line in checked.stdout.splitlines() if "ddp-repro fix" not in line) <= 80
    assert "static-graph-changed" in (work / "page.html").read_text()

    crashed = subprocess.run([*torchrun, "repro.py"], cwd=work, capture_output=True, text=True)
    assert ddp_repro("explain", input=crashed.stderr).stdout.startswith("static-graph-changed: ")

    fixed = ddp_repro("fix", "static-graph-changed", "--", *torchrun, "repro.py")
    assert fixed.returncode == 0
    assert all(f"fix static-graph-changed is active in rank {rank}" in fixed.stderr for rank in (0, 1))


def test_a_torch_that_cannot_be_watched_is_not_the_scripts_crash(check, tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '9.0.0'")
    (tmp_path / "train.py").write_text("import torch")
    result = check(sys.executable, tmp_path / "train.py")
    assert (result.status, result.verdict) == (3, "inconclusive"), result.text
    assert "check cannot watch torch 9.0.0" in result.text
