import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from repro.plugin import RankError, RankTimeout


def all_reduce_rank():
    import torch
    import torch.distributed as dist

    total = torch.tensor(dist.get_rank(), device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(total)
    return int(total)


@pytest.mark.parametrize("world_size", [1, 2, 3, 4, 8])
def test_ranks_share_a_ready_process_group(spawn, world_size):
    assert spawn(all_reduce_rank, world_size=world_size, timeout=60) == [sum(range(world_size))] * world_size


def test_values_come_back_in_rank_order(spawn):
    assert spawn(lambda offset: offset + int(os.environ["RANK"]), 10, world_size=3) == [10, 11, 12]


def poison():
    seen = hasattr(os, "poisoned")
    os.poisoned = True
    return seen, os.getpid()


def test_every_job_gets_fresh_processes_that_are_gone_afterwards(spawn):
    results = spawn(poison) + spawn(poison)
    assert [seen for seen, _ in results] == [False] * 4
    assert len({pid for _, pid in results}) == 4
    assert not any(psutil.pid_exists(pid) for _, pid in results)


def test_what_a_rank_starts_ends_with_it(spawn):
    pids = spawn(lambda: subprocess.Popen(["sleep", "600"]).pid)
    children = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    alive = psutil.wait_procs(children, timeout=5)[1]
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


def draw():
    import random

    import numpy
    import torch

    return random.random(), numpy.random.rand(), float(torch.rand(()))


def test_unseeded_ranks_draw_different_numbers(spawn):
    first, second = spawn(draw)
    assert [a == b for a, b in zip(first, second)] == [False] * 3


def fail_on_rank_one():
    if os.environ["RANK"] == "1":
        raise KeyError("missing")
    all_reduce_rank()


def test_an_exception_comes_back_with_its_rank_and_traceback(spawn):
    with pytest.raises(RankError, match="rank 1 failed: KeyError: 'missing'") as caught:
        spawn(fail_on_rank_one)
    assert caught.value.rank == 1
    assert 'raise KeyError("missing")' in caught.value.traceback
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_hang_ends_at_the_timeout(spawn):
    with pytest.raises(RankTimeout, match="no end after 2 s"):
        spawn(lambda: __import__("time").sleep(600), timeout=2)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_result_that_cannot_be_unpickled_names_its_rank(spawn):
    with pytest.raises(RankError, match=r"rank 1 failed.*cannot be unpickled"):
        spawn(lambda: Unloadable() if os.environ["RANK"] == "1" else None)


def test_ranks_see_the_environment_and_folder_of_the_test(spawn, monkeypatch, tmp_path):
    monkeypatch.setenv("COLOUR", "red")
    assert spawn(os.getenv, "COLOUR") == ["red", "red"]
    monkeypatch.delenv("COLOUR")
    monkeypatch.chdir(tmp_path)
    assert spawn(lambda: (os.getenv("COLOUR"), os.getcwd())) == [(None, str(tmp_path))] * 2


def test_output_is_captured_and_labelled(spawn, capsys):
    spawn(lambda: (print("hello", os.environ["RANK"]), os.write(2, b"native\n")))
    captured = capsys.readouterr()
    assert "[rank 0] hello 0\n" in captured.out
    assert "[rank 1] hello 1\n" in captured.out
    assert "[rank 1] native\n" in captured.err


def test_a_skip_does_not_hide_the_failure_of_another_rank(spawn):
    def skip_or_fail():
        __import__("torch").distributed.barrier()
        if os.environ["RANK"] == "0":
            pytest.skip("not here")
        raise ValueError("real")

    with pytest.raises(RankError, match="rank 1 failed: ValueError"):
        spawn(skip_or_fail, backend="gloo")


ANOTHER_PROJECT = """
    import dataclasses, os
    import pytest

    @dataclasses.dataclass
    class Batch:
        total: int

    def compare():
        seen = {"a": 1, "b": 2}
        assert seen == {"a": 1, "b": 3}

    def test_assertion(spawn):
        spawn(compare)

    def test_skip(spawn):
        spawn(lambda: pytest.skip("needs a tape drive"))

    def load():
        import torch
        loader = torch.utils.data.DataLoader(range(10), batch_size=5, num_workers=2)
        print("loaded", os.environ["FLAVOUR"])
        return Batch(sum(int(batch.sum()) for batch in loader))

    def test_workers(spawn, monkeypatch):
        monkeypatch.setenv("FLAVOUR", "mint")
        assert spawn(load) == [Batch(45), Batch(45)]
"""


@pytest.mark.parametrize("options", ["--import-mode=prepend", "--import-mode=append", "--import-mode=importlib -n 1"])
def test_it_behaves_in_another_project_and_leaves_no_file(tmp_path, options):
    tests, scratch = tmp_path / "project" / "deep" / "checks", tmp_path / ("long" * 30)
    tests.mkdir(parents=True)
    scratch.mkdir()
    (tests / "test_theirs.py").write_text(textwrap.dedent(ANOTHER_PROJECT))
    command = [sys.executable, "-m", "pytest", "-p", "repro.plugin", "-rA", "--basetemp=base", *options.split()]
    environ = {**os.environ, "TMPDIR": str(scratch)}
    output = subprocess.run(command, cwd=tmp_path / "project", env=environ, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed, 1 skipped" in output, output
    assert "{'b': 2} != {'b': 3}" in output
    assert "needs a tape drive" in output
    assert "[rank 1] loaded mint" in output
    assert list(scratch.iterdir()) == []
