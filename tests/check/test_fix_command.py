import signal
import subprocess
import sys
from pathlib import Path

import pytest


def test_the_exit_status_and_the_streams_are_the_commands_own(ddp_repro):
    done = ddp_repro("fix", "unused-parameters", "--", "sh", "-c", "cat; exit 42", input="hello")
    assert (done.returncode, done.stdout) == (42, "hello")
    assert "is active" not in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_the_command(number):
    script = f"import signal, sys, time; signal.signal({int(number)}, lambda *_: sys.exit(9)); print(); time.sleep(99)"
    command = [Path(sys.executable).with_name("ddp-repro"), "fix", "unused-parameters", "--", sys.executable, "-uc"]
    with subprocess.Popen([*command, script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == 9


def test_an_existing_sitecustomize_still_runs_and_is_the_one_imported(ddp_repro, work, monkeypatch):
    (work / "sitecustomize.py").write_text("MARK = 7")
    monkeypatch.setenv("PYTHONPATH", str(work))
    script = "import sys; print(sys.modules['sitecustomize'].MARK, 'torch' in sys.modules, 'repro' in sys.modules)"
    assert ddp_repro("fix", "unused-parameters", "--", sys.executable, "-c", script).stdout == "7 False False\n"


@pytest.mark.suites
def test_fixes_reach_the_ranks_that_lightning_spawns(ddp_repro, scripts, work):
    source = (scripts / "cases" / "pl_gan_toggle.py").read_text()
    (work / "train.py").write_text(source.replace("DDPStrategy(", "DDPStrategy(start_method='spawn', "))
    names = ("multi-optimizer-unused-parameters", "static-graph-manual-unsynced")
    done = ddp_repro("fix", *names, "--", sys.executable, "train.py")
    assert done.returncode == 0, done.stderr
    assert all(f"fix {name} is active in rank {rank}" in done.stderr for name in names for rank in (0, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["unused-parameter", "--", "true"], "Did you mean 'unused-parameters'?"),
        (["uneven-inputs", "--", "true"], "has no patch"),
        (["unused-parameters"], "no launch command"),
        (["unused-parameters", "--", "no-such-launcher"], "does not exist"),
    ],
)
def test_bad_input_starts_nothing(arguments, message, ddp_repro):
    done = ddp_repro("fix", *arguments)
    assert done.returncode == 2
    assert message in done.stderr
