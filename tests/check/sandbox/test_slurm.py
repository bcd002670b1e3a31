"""Under a scheduler, check goes inside srun. Put around it, it stops the job before any file is touched."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent
DOCS = Path(__file__).parents[3] / "docs" / "sandbox.md"


@pytest.fixture
def slurm(scripts, tmp_path, monkeypatch, port):
    """Starts the daemon, and puts srun and scontrol on PATH."""
    stand_in, name, daemons = [sys.executable, scripts / "slurm.py"], f"slurm-{os.getpid()}", []
    programs = {"srun": f'exec {sys.executable} {stand_in[1]} srun {name} "$@"', "scontrol": "echo 127.0.0.1"}
    for program, line in programs.items():
        (tmp_path / program).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path), str(BIN), os.environ["PATH"]]))
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "train", "SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": port}
    for variable, value in {**job, "SLURM_JOB_NODELIST": "127.0.0.1", "PET_LOCAL_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(variable, value)

    def allocate(nodes, each):
        daemons.append(subprocess.Popen([*stand_in, "daemon", name, str(nodes), str(each)], stdout=subprocess.PIPE))
        daemons[-1].stdout.readline()

    yield allocate
    for daemon in daemons:
        daemon.kill()
        daemon.communicate()


@pytest.mark.parametrize("options", [[], ["--network", "all"]], ids=["default", "network open"])
def test_a_rank_that_a_daemon_would_start_never_gets_to_its_first_line(level, options, slurm, check, work):
    slurm(1, 2)
    (work / "last.pt").write_text("precious")
    result = check("srun", sys.executable, "-c", "open('last.pt', 'w')", options=options)
    assert (result.status, result.verdict, (work / "last.pt").read_text()) == (3, "inconclusive", "precious")
    assert "srun ddp-repro check -- torchrun" in result.reason
    assert ("outside the sandbox" in result.reason) == bool(options)


@pytest.mark.parametrize(
    ("launcher", "script", "nodes", "each"),
    [
        pytest.param("torchrun", "sharded.py", 2, 1, marks=pytest.mark.suites),
        ("python", "launchers.py", 1, 2),
    ],
)
def test_the_lines_in_the_docs_give_every_task_the_jobs_verdict(
    launcher, script, nodes, each, slurm, scripts, work, port
):
    slurm(nodes, each)
    (batch,) = [block for block in re.findall(r"```sh\n(.*?)```", DOCS.read_text(), re.S) if f"-- {launcher}" in block]
    arguments = "everyday" if launcher == "torchrun" else "ddp"
    batch = batch.replace("train.py", f"{scripts / script} {arguments}").replace("29500", port)
    batch = batch.replace("--nproc-per-node 8", "--nproc-per-node 1").replace(" check ", " check --steps 3 ")
    done = subprocess.run(["bash", "-c", batch], cwd=work, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.count("match: no fault found in 3 steps on 2 ranks")) == (0, 2), done.stdout
    assert os.listdir(work) == []
