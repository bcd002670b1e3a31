"""``ddp-repro matrix`` as a process: its files, its exit status and its signals."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.launches

COMMAND = str(Path(sys.executable).with_name("ddp-repro"))
SUITE = "suites:\n  small:\n    framework: torch\n    static_graph: [no, yes]\n    accumulate_grad_batches: [1, 2]\n"
SLOW_MODEL = """
import os, time, torch

def factory():
    def loss(model, batch):
        if os.environ.get("WORLD_SIZE") == "3" and os.path.exists("hold"):
            open("holding", "w").close()
            time.sleep(600)
        return model(batch).square().mean()

    return torch.nn.Linear(2, 2), list(torch.randn(6, 3, 2)), loss
"""


def run(folder, *arguments, **environ):
    return subprocess.run(
        [COMMAND, *arguments], cwd=folder, env={**os.environ, **environ}, capture_output=True, text=True, timeout=600
    )


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """Two shards, run in a folder that holds a repro.py and is on PYTHONPATH."""
    folder = tmp_path_factory.mktemp("sharded")
    (folder / "small.yaml").write_text(SUITE)
    (folder / "repro.py").write_text("raise SystemExit('the user script ran')\n")
    (folder / "tmp").mkdir()
    arguments = ("matrix", "--matrix", "small.yaml", "--backend", "gloo")
    runs = [
        run(folder, *arguments, "--shard", f"{n}/2", "--json", f"{n}.json", PYTHONPATH=".", TMPDIR=str(folder / "tmp"))
        for n in (1, 2)
    ]
    return folder, runs


def test_it_shows_progress_and_a_summary_by_bug_and_leaves_no_file(sharded):
    folder, (_, done) = sharded
    assert done.returncode == 0, done.stderr
    assert "2/2 cells" in done.stderr
    assert "static-graph-accumulation: 1 cell (crash)" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    assert list((folder / "tmp").iterdir()) == []


def test_the_json_has_the_fixed_fields(sharded):
    document = json.loads((sharded[0] / "2.json").read_text())
    plain, cured = document["results"]
    assert document["format"] == 1
    assert {"torch", "lightning", "backend", "device"} <= set(document["environment"])
    assert (plain["verdict"], plain["bug"], plain["fixed"], plain["as_expected"]) == ("match", None, None, True)
    assert (cured["verdict"], cured["bug"], cured["max_error"]) == ("crash", "static-graph-accumulation", None)
    assert (cured["backend"], cured["device"], cured["cell"]["static_graph"]) == ("gloo", "cpu", True)
    assert (cured["fixed"]["fixes"], cured["fixed"]["verdict"]) == (["static-graph-accumulation"], "match")
    assert cured["fixed"]["max_error"] < 1e-5
    assert cured["seconds"] > 0


def test_merging_all_shards_gives_the_whole_suite_in_order(sharded, cli, tmp_path):
    status, output, _ = cli("merge", sharded[0] / "2.json", sharded[0] / "1.json", "--json", tmp_path / "all.json")
    cells = [result["cell"] for result in json.loads((tmp_path / "all.json").read_text())["results"]]
    assert (status, "4 cells: 3 match, 1 match with fixes" in output) == (0, True)
    assert [(c["static_graph"], c["accumulate_grad_batches"]) for c in cells] == [(0, 1), (0, 2), (1, 1), (1, 2)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "shard 2/2 is missing"),
        (lambda second: second["environment"].update(torch="2.0.1"), "ran on different stacks: torch"),
        (lambda second: second["shard"].update(selection="other"), "shards of different runs"),
        (lambda second: second["shard"].update(index=1), "are both shard 1"),
        (lambda second: second["results"].pop(), "holds only 1 of 2 cells"),
    ],
)
def test_merging_refuses_what_is_not_one_whole_run(sharded, cli, tmp_path, change, message):
    files = [sharded[0] / "1.json"]
    if change:
        second = json.loads((sharded[0] / "2.json").read_text())
        change(second)
        files.append(tmp_path / "second.json")
        files[1].write_text(json.dumps(second))
    status, _, errors = cli("merge", *files)
    assert (status, message in errors) == (2, True), errors


def test_nccl_without_a_gpu_cannot_run(tmp_path):
    done = run(tmp_path, "matrix", "--backend", "nccl", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 3
    assert "needs a GPU" in done.stderr


@pytest.fixture
def held(tmp_path, request):
    """A run that has finished its first cell and is stuck in its second, with every process below it."""
    (tmp_path / "slow.py").write_text(SLOW_MODEL)
    (tmp_path / "m.yaml").write_text("suites: {s: {framework: torch, workload: 'slow:factory', world_size: [2, 3]}}")
    (tmp_path / "hold").touch()
    (tmp_path / "tmp").mkdir()
    command = [
        COMMAND,
        "matrix",
        "--matrix",
        "m.yaml",
        "--jobs",
        "1",
        "--backend",
        "gloo",
        *getattr(request, "param", []),
    ]
    environ = {**os.environ, "TMPDIR": str(tmp_path / "tmp")}
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=environ,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    ) as controller:
        try:
            deadline = time.monotonic() + 300
            while not (tmp_path / "holding").exists():
                assert controller.poll() is None, controller.stderr.read()
                assert time.monotonic() < deadline
                time.sleep(0.05)
            below = psutil.Process(controller.pid).children(recursive=True)
            assert len(below) == 4  # the server and three ranks
            yield controller, below
        finally:
            controller.kill()


def survivors(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(map(running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(running, processes))


def test_ctrl_c_ends_the_ranks_and_keeps_the_results_and_the_run_resumes(held, tmp_path):
    controller, below = held
    controller.send_signal(signal.SIGINT)
    errors = controller.communicate(timeout=60)[1]
    assert (controller.returncode, survivors(below), list((tmp_path / "tmp").iterdir())) == (130, [], [])
    assert "Continue with: ddp-repro matrix --resume ddp-repro-interrupted.json" in errors
    kept = json.loads((tmp_path / "ddp-repro-interrupted.json").read_text())["results"]

    (tmp_path / "hold").unlink()
    resumed = run(tmp_path, "matrix", "--resume", "ddp-repro-interrupted.json")
    results = json.loads((tmp_path / "ddp-repro-interrupted.json").read_text())["results"]
    assert resumed.returncode == 0, resumed.stderr
    assert [result["verdict"] for result in results] == ["match", "match"]
    assert results[:1] == kept  # down to its seconds, so it was not run again


@pytest.mark.parametrize("held", [["--json", "results.json"]], indirect=True)
@pytest.mark.suites
def test_a_run_that_was_killed_with_sigkill_resumes(held, tmp_path):
    def saved():
        return json.loads((tmp_path / "results.json").read_text())["results"]

    deadline = time.monotonic() + 30
    while not saved() and time.monotonic() < deadline:
        time.sleep(0.05)
    held[0].kill()
    held[0].wait()
    kept = saved()
    assert [result["verdict"] for result in kept] == ["match"]

    (tmp_path / "hold").unlink()
    resumed = run(tmp_path, "matrix", "--resume", "results.json")
    assert resumed.returncode == 0, resumed.stderr
    assert [result["verdict"] for result in saved()] == ["match", "match"]
    assert saved()[:1] == kept


def test_killing_the_controller_leaves_no_orphan_and_no_file(held, tmp_path):
    controller, below = held
    controller.kill()
    assert survivors(below) == []
    assert list((tmp_path / "tmp").iterdir()) == []
