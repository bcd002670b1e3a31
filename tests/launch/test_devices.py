"""The logic of placement, with made-up GPUs. No test here touches CUDA."""

import contextlib
import os
import threading

import pytest

from repro.core.errors import CannotRun
from repro.launch import devices
from repro.launch.inside.machine import Card, Cards
from repro.launch.launcher import Launcher

CARDS = tuple(Card("card", f"uuid-{n}", 8 * 2**30) for n in range(4))
FOUR = devices.visible_gpus(CARDS, {})


class WouldWait(Exception):
    pass


def refuse_to_wait():
    raise WouldWait


@pytest.fixture
def lease(tmp_path):
    return lambda gpus, ranks, small=False: devices.lease(gpus, ranks, refuse_to_wait, small, tmp_path)


@pytest.mark.parametrize(
    ("wanted", "cards", "backend"), [("auto", CARDS, "nccl"), ("auto", (), "gloo"), ("gloo", CARDS, "gloo")]
)
def test_the_backend_follows_the_gpus(wanted, cards, backend):
    assert devices.choose_backend(wanted, lambda: Cards(cards)) == backend


def test_nccl_without_a_gpu_gives_the_reason_that_torch_gave():
    with pytest.raises(CannotRun, match="Found no NVIDIA driver"):
        devices.choose_backend("nccl", lambda: Cards(why_none="Found no NVIDIA driver on your system."))


def test_cuda_visible_devices_is_honoured(lease):
    with lease(devices.visible_gpus(CARDS[:2], {"CUDA_VISIBLE_DEVICES": "5, GPU-b"}), 2) as held:
        assert devices.place([0, 1], held)[1] == ("cuda:1", {"CUDA_VISIBLE_DEVICES": "5,GPU-b"})


def test_parallel_jobs_get_different_gpus_and_a_third_waits(lease):
    with lease(FOUR, 2) as first:
        with lease(FOUR, 2) as second:
            assert {*first, *second} == set(FOUR)
            with pytest.raises(WouldWait), lease(FOUR, 1, small=True):
                pass
        with lease(FOUR, 2) as third:
            assert third == second


def test_small_jobs_spread_over_the_gpus_and_then_share_them_up_to_their_memory(lease):
    with contextlib.ExitStack() as jobs:
        held = [jobs.enter_context(lease(FOUR, 2, small=True)) for _ in range(4)]
        assert held == [list(FOUR[:2]), list(FOUR[2:])] * 2
        with pytest.raises(WouldWait), lease(FOUR, 1, small=True):
            pass


def test_a_job_of_unknown_size_waits_for_a_small_one(lease):
    with lease(FOUR[:1], 2, small=True), pytest.raises(WouldWait), lease(FOUR[:1], 2):
        pass


def test_ranks_that_share_a_gpu_look_like_separate_hosts_to_nccl():
    places = devices.place([0, 1, 2], FOUR[:1])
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
