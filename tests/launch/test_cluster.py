"""Two torchrun agents on loopback stand for two nodes. They share no folder."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.launches

BIN = Path(sys.executable).parent
READY_TWICE = "{framework: torch, workload: shared_block, checkpointing: reentrant, world_size: 4, precision: 16}"
ENDLESS = f"{{framework: torch, world_size: 4, accumulate_grad_batches: {list(range(1, 200))}}}"


@contextlib.contextmanager
def agents(tmp_path, suite, backend="gloo", on_node_1=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    started = []
    for node in (0, 1):
        folder = tmp_path / str(node)
        folder.mkdir()
        (folder / "m.yaml").write_text(f"suites: {{s: {suite}}}")
        torchrun = f"--nnodes 2 --node-rank {node} --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
        ours = f"matrix --matrix m.yaml --backend {backend} --json results.json"
        command = [BIN / "torchrun", *torchrun.split(), "--no-python", BIN / "ddp-repro", *ours.split()]
        with (folder / "log").open("w") as log:
            environ = {**os.environ, "TMPDIR": str(folder), **(on_node_1 if node and on_node_1 else {})}
            started.append(subprocess.Popen(command, cwd=folder, env=environ, stdout=log, stderr=log))
    try:
        yield started
    finally:
        for agent in started:
            agent.terminate()
            agent.wait()


def wait_for(text, log):
    deadline = time.monotonic() + 300
    while text not in log.read_text():
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)


def test_a_cell_that_spans_two_nodes_goes_through_crash_fix_and_match(tmp_path):
    with agents(tmp_path, READY_TWICE) as started:
        assert [agent.wait(300) for agent in started] == [0, 0], (tmp_path / "0" / "log").read_text()
    (result,) = json.loads((tmp_path / "0" / "results.json").read_text())["results"]
    assert (result["verdict"], result["bug"], result["fixed"]["verdict"]) == (
        "crash",
        "checkpoint-ready-twice",
        "match",
    )
    assert sorted(failure["rank"] for failure in result["failures"]) == [0, 1, 2, 3]
    assert result["fixed"]["evidence"]["world_size"] == 4
    assert not (tmp_path / "1" / "results.json").exists()


@pytest.mark.suites
def test_two_agents_on_one_gpu_do_not_wait_for_each_other(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "gpu" / "made_up"))
    monkeypatch.setenv("MADE_UP_GPUS", "1")
    with agents(tmp_path, "{framework: torch}", "nccl") as started:
        assert [agent.wait(300) for agent in started] == [0, 0], (tmp_path / "0" / "log").read_text()
    (result,) = json.loads((tmp_path / "0" / "results.json").read_text())["results"]
    assert (result["verdict"], result["backend"]) == ("match", "nccl")


@pytest.mark.suites
def test_nodes_with_different_stacks_are_refused(tmp_path):
    other = tmp_path / "other" / "accelerate-0.1.dist-info"
    other.mkdir(parents=True)
    (other / "METADATA").write_text("Name: accelerate\nVersion: 0.1\n")
    (other.parent / "accelerate.py").write_text("__version__ = '0.1'\n")
    with agents(tmp_path, "{framework: torch}", on_node_1={"PYTHONPATH": str(other.parent)}) as started:
        assert all(agent.wait(300) for agent in started)
    log = (tmp_path / "0" / "log").read_text()
    assert re.search(r"nodes 0 and 1 have different stacks: accelerate \S+ and 0.1", log)
    assert not (tmp_path / "0" / "results.json").exists()


@pytest.mark.parametrize(
    ("lost", "message"),
    [(1, "ddp-repro: lost node 1"), (0, "ddp-repro: node 1 lost node 0")],
)
@pytest.mark.suites
def test_losing_an_agent_is_a_clear_error_and_keeps_the_results(tmp_path, lost, message):
    with agents(tmp_path, ENDLESS) as started:
        wait_for("1/199 cells", tmp_path / "0" / "log")
        orphans = psutil.Process(started[lost].pid).children(recursive=True)
        started[lost].kill()
        assert started[1 - lost].wait(300) != 0
        wait_for("Kept ", tmp_path / "0" / "log")
    assert message in (tmp_path / str(1 - lost) / "log").read_text()
    assert {r["verdict"] for r in json.loads((tmp_path / "0" / "results.json").read_text())["results"]} == {"match"}
    alive = psutil.wait_procs(orphans, timeout=20)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
