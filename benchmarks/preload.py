"""One two-rank test in a module that imports PyTorch's distributed tests, through its harness and through ``spawn``.

    python benchmarks/preload.py

Both run in one pytest session, in turn, and the times are pytest's own.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

HEAVY = "torch.testing._internal.distributed.distributed_test"
AT_LEAST_TIMES_PYTORCH = 20
ROUNDS, SPAWNS_A_ROUND = 3, 10

TESTS = f"""
import pytest, torch, torch.distributed as dist
import {HEAVY}
from torch.testing._internal.common_distributed import MultiProcessTestCase

def train():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 4))
    model(torch.randn(4, 8)).square().mean().backward()
    dist.barrier()

class Harness(MultiProcessTestCase):
    __test__ = False
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_harness(self):
        dist.init_process_group("gloo", store=dist.FileStore(self.file_name, 2), rank=self.rank, world_size=2)
        train()
        dist.destroy_process_group()

def test_warm_up(spawn):
    spawn(train)
"""
ROUND = f"""
class TestRound{{0}}(Harness):
    __test__ = True

@pytest.mark.parametrize("again", range({SPAWNS_A_ROUND}))
def test_spawn_{{0}}(spawn, again):
    spawn(train)
"""


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_both.py").write_text(TESTS + "".join(map(ROUND.format, range(ROUNDS))))
        options = ["-p", "repro.plugin", "--ddp-backend=gloo", f"--ddp-preload={HEAVY}", "--junitxml=times.xml", "-q"]
        # PyTorch's module reads the first two as it is imported.
        environ = {**os.environ, "BACKEND": "gloo", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([sys.executable, "-m", "pytest", *options], cwd=folder, env=environ, check=True)
        cases = list(ElementTree.parse(Path(folder, "times.xml")).iter("testcase"))
    medians = {}
    for kind in ("harness", "spawn"):
        times = [float(case.attrib["time"]) for case in cases if case.attrib["name"].startswith(f"test_{kind}")]
        medians[kind] = statistics.median(times)
        print(f"{kind:8} {medians[kind]:7.3f} s  (median of {len(times)})")
    ratio = medians["harness"] / medians["spawn"]
    print(f"{ratio:.0f} times as fast as PyTorch's harness (target: at least {AT_LEAST_TIMES_PYTORCH})")
    return int(ratio < AT_LEAST_TIMES_PYTORCH)


if __name__ == "__main__":
    sys.exit(main())
