"""The NCCL path up to the first real kernel, with GPUs that made_up/sitecustomize.py invents."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from repro.core.errors import BackendBroken
from repro.launch.launcher import Launcher
from repro.launch.preflight import preflight

pytestmark = pytest.mark.launches

MADE_UP = str(Path(__file__).with_name("made_up"))


@pytest.fixture
def one_gpu(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PYTHONPATH", MADE_UP)
    monkeypatch.setenv("MADE_UP_GPUS", "1")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.yaml").write_text("suites: {s: {framework: torch, accumulate_grad_batches: [1, 2, 3, 4, 5, 6]}}")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("nccl_fails", ["unhandled system error", "NCCL WARN Error: failed to extend /dev/shm", "--shm-size"]),
        ("nccl_hangs", ["all-reduce on 2 ranks hung", "NCCL_P2P_DISABLE"]),
        ("old_driver", ["driver on your system is too old", "nvidia-smi"]),
    ],
)
def test_a_broken_gpu_is_exit_3_with_its_own_reason_and_no_cell(one_gpu, cli, monkeypatch, fault, words):
    monkeypatch.setenv("MADE_UP_FAULT", fault)
    if fault == "nccl_hangs":
        monkeypatch.setenv("DDP_REPRO_PREFLIGHT_SECONDS", "4")
    status, output, errors = cli("matrix", "--matrix", "m.yaml", "--json", "results.json")
    assert (status, output, os.path.exists("results.json")) == (3, "", False)
    assert [word for word in [*words, "--backend gloo"] if word not in errors] == []


def test_cells_share_one_gpu(one_gpu, cli, monkeypatch):
    monkeypatch.setenv("MADE_UP_LOG", "visits")
    status, _, errors = cli("matrix", "--matrix", "m.yaml", "--jobs", "4", "--json", "results.json")
    results = json.loads(Path("results.json").read_text())["results"]
    assert status == 0, errors
    assert {(result["verdict"], result["backend"], result["device"]) for result in results} == {
        ("match", "nccl", "cuda (Made-up)")
    }
    jobs_at_once = [int(line.split()[1]) for line in Path("visits").read_text().splitlines()]
    assert max(jobs_at_once) > 1


def shared_memory_of(megabytes, monkeypatch):
    """The made-up NCCL dies as the real one does when its ranks, of all jobs together, need more."""
    usage = shutil.disk_usage(os.curdir)._replace(free=megabytes * 2**20)
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage)
    monkeypatch.setenv("MADE_UP_SHARED_MEMORY", str(megabytes * 2**20))


def test_cells_wait_for_each_other_where_shared_memory_holds_only_one(one_gpu, cli, monkeypatch):
    shared_memory_of(100, monkeypatch)
    status, output, errors = cli("matrix", "--matrix", "m.yaml", "--jobs", "4")
    assert status == 0, output + errors
    assert "6 cells: 6 match" in output


@pytest.mark.parametrize(("megabytes", "world", "room"), [(64, 2, 1), (100, 4, 2)])
def test_too_little_shared_memory_for_the_largest_cell_is_found_first(
    one_gpu, cli, monkeypatch, megabytes, world, room
):
    shared_memory_of(megabytes, monkeypatch)
    Path("m.yaml").write_text(f"suites: {{s: {{framework: torch, world_size: {world}}}}}")
    status, output, errors = cli("matrix", "--matrix", "m.yaml")
    assert (status, output) == (3, "")
    assert f"/dev/shm, which has room for {room}. Give the container more shared memory" in errors
    assert "NCCL_SHM_DISABLE" not in errors


@pytest.fixture(scope="module")
def two_gpus():
    environ = {"PYTHONPATH": MADE_UP, "MADE_UP_GPUS": "2", "CUDA_VISIBLE_DEVICES": "0,1"}
    with Launcher("nccl", environ=environ) as launcher:
        yield launcher


def test_where_ranks_cannot_share_a_gpu_only_the_cells_that_must_are_refused(two_gpus, monkeypatch):
    monkeypatch.setenv("MADE_UP_FAULT", "no_sharing")
    two_gpus.room_for_small_ranks = 0
    preflight(two_gpus, largest_world=2)
    assert (two_gpus.room_for_small_ranks, two_gpus.slots) == (0, 2)
    with pytest.raises(BackendBroken, match=r"(?s)Duplicate GPU.*Ranks cannot share a GPU here"):
        preflight(two_gpus, largest_world=4)


def test_the_preflight_finds_how_many_ranks_fit_the_free_memory(two_gpus):
    preflight(two_gpus, largest_world=4)
    assert two_gpus.room_for_small_ranks == 2 * 39


def test_an_all_reduce_that_gives_a_wrong_sum_fails_the_preflight(two_gpus, monkeypatch):
    monkeypatch.setenv("MADE_UP_FAULT", "nccl_adds_wrongly")
    with pytest.raises(BackendBroken, match="should give 6 gave"):
        preflight(two_gpus)


def wait_as_on_nccl():
    import time

    import torch

    if torch.distributed.get_rank() == 0:
        torch.distributed.all_reduce(torch.ones(1), async_op=True)
    time.sleep(3600)


def test_a_hang_is_blamed_on_the_rank_that_is_behind_although_no_stack_shows_a_collective(two_gpus):
    first = two_gpus.run(wait_as_on_nccl, timeout=4).failures[0]
    assert (first.rank, first.ending) == (1, "stuck")


def test_a_deadlock_of_a_tiny_model_is_seen_long_before_the_timeout(two_gpus, monkeypatch):
    assert two_gpus.gpu_count == 2
    monkeypatch.setenv("DDP_REPRO_PREFLIGHT_SECONDS", "2")
    first = two_gpus.run(wait_as_on_nccl, timeout=60, small=True).failures[0]
    assert (first.rank, first.ending, first.message.partition(":")[0]) == (1, "stuck", "deadlock")


def compile_on_another_thread():
    """As CUDA's backward may. The main thread stands still meanwhile, and so does the other rank."""
    import threading
    import time

    import torch

    def work():
        exec("time.sleep(0.25)\n" * 16, {"time": time})

    if torch.distributed.get_rank() == 0:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    torch.distributed.barrier()


def test_a_rank_that_works_on_another_thread_is_no_deadlock(two_gpus, monkeypatch):
    assert two_gpus.gpu_count == 2
    monkeypatch.setenv("DDP_REPRO_PREFLIGHT_SECONDS", "2")
    assert two_gpus.run(compile_on_another_thread, small=True).failures == ()


def count_gpus():
    import torch

    return torch.cuda.device_count()


def test_a_rank_counts_its_own_gpus_although_the_server_has_counted_all(two_gpus):
    assert two_gpus.run(count_gpus, world_size=1).values() == [1]


def test_gloo_ranks_see_no_gpu_unless_a_test_spawned_them(two_gpus):
    assert two_gpus.run(count_gpus, backend="gloo").values() == [0, 0]
    assert two_gpus.run(count_gpus, backend="gloo", sees_gpus=True).values() == [2, 2]


def hazard_once_cuda_has_started():
    import torch

    from repro.launch.inside.machine import fork_hazard

    torch._C._cuda_isInBadFork = lambda: True
    return fork_hazard()


@pytest.mark.parametrize(("sees_gpus", "hazard"), [(True, "an import initialised CUDA"), (False, "")])
def test_cuda_in_the_server_rules_out_forking_only_if_there_is_a_gpu(two_gpus, sees_gpus, hazard):
    options = {"world_size": 1, "group": False, "backend": "gloo", "sees_gpus": sees_gpus}
    assert two_gpus.run(hazard_once_cuda_has_started, **options).values() == [hazard]


def test_another_stack_is_on_gloo_unless_nccl_is_asked_for():
    environ = {"PYTHONPATH": MADE_UP, "MADE_UP_GPUS": "1", "CUDA_VISIBLE_DEVICES": "0"}
    with Launcher("auto", Path(sys.executable), environ) as launcher:
        assert (launcher.environment.backend, launcher.environment.device) == ("gloo", "cpu")
    with Launcher("nccl", Path(sys.executable), environ) as launcher:
        assert launcher.environment.backend == "nccl"
