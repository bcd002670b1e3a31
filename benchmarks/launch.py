"""The same two-rank DDP cell through four launchers, side by side in one run: python benchmarks/launch.py"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from typing import Any

RANKS = 2
AT_LEAST_TIMES_PYTORCH = 35
AT_MOST_TIMES_BARE = 1.25


def cell() -> None:
    import torch
    import torch.distributed as dist

    torch.manual_seed(dist.get_rank())
    layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()


def join_and_run(rank: int, store: str) -> None:
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS)
    cell()
    dist.barrier()  # a rank that exits early can break its peer
    dist.destroy_process_group()


def through_multiprocessing(method: str) -> None:
    context: Any = multiprocessing.get_context(method)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=join_and_run, args=(rank, f"{folder}/store")) for rank in range(RANKS)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * RANKS


def __getattr__(name: str) -> Any:
    """Defines PyTorch's test case on demand, so that the other launchers' ranks do not pay for its imports."""
    if name != "PyTorchCase":
        raise AttributeError(name)
    from torch.testing._internal.common_distributed import MultiProcessTestCase

    class PyTorchCase(MultiProcessTestCase):
        __qualname__ = name
        world_size = RANKS

        def setUp(self) -> None:
            super().setUp()
            self._spawn_processes()

        def test_cell(self) -> None:
            join_and_run(self.rank, self.file_name)

    globals()[name] = PyTorchCase
    return PyTorchCase


def through_pytorch() -> None:
    result = unittest.TestResult()
    sys.modules[__name__].PyTorchCase("test_cell").run(result)
    assert result.wasSuccessful(), result.errors + result.failures
    assert not result.skipped, result.skipped


def die_on_rank_one() -> None:
    import torch.distributed as dist

    dist.barrier()
    if dist.get_rank() == 1:
        print(time.time())
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(60)  # the worst case: a peer that does not notice


def seconds_to_report_a_death(launcher: Any) -> float:
    launch = launcher.run(die_on_rank_one, world_size=RANKS)
    assert launch.failures[0].rank == 1
    return time.time() - float(launch.reports[1].stdout)


def seconds(launch: Callable[[], object]) -> float:
    started = time.perf_counter()
    launch()
    return time.perf_counter() - started


def main() -> int:
    from repro.launch.launcher import Launcher

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="each has one slow launch and ten fast ones of a kind")
    rounds = parser.parse_args().rounds
    os.environ.update(GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0", OMP_NUM_THREADS="1")
    multiprocessing.set_forkserver_preload(["__main__", "torch", "torch.distributed", "torch._dynamo"])
    with Launcher("gloo") as launcher:
        slow = {"MultiProcessTestCase": through_pytorch, "spawn": lambda: through_multiprocessing("spawn")}
        fast = {
            "bare fork server": lambda: through_multiprocessing("forkserver"),
            "ddp-repro": lambda: launcher.run(cell, world_size=RANKS).values(),
        }
        launchers = {**slow, **fast}
        for launch in launchers.values():  # starts the servers and warms the disk cache
            launch()
        times: dict[str, list[float]] = {name: [] for name in launchers}
        for name in [*slow, *list(fast) * 10] * rounds:  # interleaved, so that drift falls on all alike
            times[name].append(seconds(launchers[name]))
        slowest_report = max(seconds_to_report_a_death(launcher) for _ in range(20))
    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, median in medians.items():
        print(f"{name:22} {median:7.3f} s  (median of {len(times[name])})")
    speed_up = medians["MultiProcessTestCase"] / medians["ddp-repro"]
    overhead = medians["ddp-repro"] / medians["bare fork server"]
    print(f"{speed_up:.0f} times as fast as PyTorch's harness (target: at least {AT_LEAST_TIMES_PYTORCH})")
    print(f"{overhead:.2f} times the bare fork server's time (target: at most {AT_MOST_TIMES_BARE})")
    print(f"a dead rank was reported within {slowest_report:.2f} s (the slowest of 20)")
    return 0 if speed_up >= AT_LEAST_TIMES_PYTORCH and overhead <= AT_MOST_TIMES_BARE else 1


if __name__ == "__main__":
    sys.exit(main())
