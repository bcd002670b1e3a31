"""The logic of placement, with made-up GPUs. No test here touches CUDA."""

import os
import threading

import pytest

from repro.errors import CannotRun
from repro.launch import devices
from repro.launch.launcher import Launcher

FOUR = devices.visible_gpus([("card", f"uuid-{n}") for n in range(4)], {})


class WouldWait(Exception):
    pass


def refuse_to_wait():
    raise WouldWait


@pytest.mark.parametrize(
    ("wanted", "gpus", "backend"), [("auto", FOUR, "nccl"), ("auto", (), "gloo"), ("gloo", FOUR, "gloo")]
)
def test_the_backend_follows_the_gpus(wanted, gpus, backend):
    assert devices.choose_backend(wanted, gpus) == backend


def test_cuda_visible_devices_is_honoured(tmp_path):
    gpus = devices.visible_gpus([("card", "a"), ("card", "b")], {"CUDA_VISIBLE_DEVICES": "5, GPU-b"})
    with devices.lease(gpus, 2, refuse_to_wait, tmp_path) as held:
        assert devices.place(1, 2, held) == ("cuda:1", {"CUDA_VISIBLE_DEVICES": "5,GPU-b"})


def test_parallel_jobs_get_different_gpus_and_a_third_waits(tmp_path):
    with devices.lease(FOUR, 2, refuse_to_wait, tmp_path) as first:
        with devices.lease(FOUR, 2, refuse_to_wait, tmp_path) as second:
            assert {*first, *second} == set(FOUR)
            with pytest.raises(WouldWait), devices.lease(FOUR, 1, refuse_to_wait, tmp_path):
                pass
        with devices.lease(FOUR, 2, refuse_to_wait, tmp_path) as third:
            assert third == second


def test_ranks_that_share_a_gpu_look_like_separate_hosts_to_nccl(tmp_path):
    with devices.lease(FOUR[:1], 3, refuse_to_wait, tmp_path) as held:
        places = [devices.place(rank, 3, held) for rank in range(3)]
    assert [device for device, _ in places] == ["cuda:0"] * 3
    assert len({environ["NCCL_HOSTID"] for _, environ in places}) == 3


def test_where_forking_is_unsafe_ranks_are_spawned_and_it_says_so(tmp_path):
    (tmp_path / "threaded.py").write_text(
        "import threading, time\nthreading.Thread(target=time.sleep, args=[999]).start()"
    )
    notices = []
    with Launcher("gloo", environ={"PYTHONPATH": str(tmp_path)}, notify=notices.append) as launcher:
        launcher.preload(["threaded"])
        fresh = launcher.run(lambda: (os.environ["RANK"], "threaded" in __import__("sys").modules)).values()
    assert fresh == [("0", False), ("1", False)]
    assert len(notices) == 1
    assert "start with spawn" in notices[0]
    assert "an import started a thread" in notices[0]


def test_a_preload_that_fails_is_not_silent(launcher):
    with pytest.raises(CannotRun, match=r"(?s)cannot import no_such_library.*ModuleNotFoundError"):
        launcher.preload(["no_such_library"])


def test_jobs_run_side_by_side_without_mixing(launcher):
    results = {}

    def job(number):
        results[number] = launcher.run(lambda: number, backend="gloo").values()

    threads = [threading.Thread(target=job, args=[number]) for number in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: [number, number] for number in range(6)}
