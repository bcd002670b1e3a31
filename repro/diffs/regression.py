"""The test that goes with a change.

Upstream would add it to a suite, but most suites are not installed with torch, so a diff has no context for them.
The test is therefore a new file that runs alone, and the commit's message names the suite that it belongs in.
"""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

DDP_SUITE = "torch/testing/_internal/distributed/distributed_test.py::DistributedTest._DistTestBase"
DYNAMO_SUITE = "test/distributed/test_dynamo_distributed.py::TestFakeDistributedSingleProc"
PYTHON_REDUCER_SUITE = "test/distributed/_composable/test_replicate_with_compiler.py::ReplicateTest"
_FSDP_TESTS = "test/distributed/_composable/fsdp"
FSDP_ACCUMULATION_SUITE = f"{_FSDP_TESTS}/test_fully_shard_training.py::TestFullyShardGradientAccumulation"
FSDP_PRECISION_SUITE = f"{_FSDP_TESTS}/test_fully_shard_mixed_precision.py::TestFullyShardMixedPrecisionTraining"
PIPELINE_SUITE = "test/distributed/pipelining/test_schedule_multiproc.py::ScheduleTest"
PIPELINE_REPLICAS_SUITE = "test/distributed/test_composability.py::ComposabilityTest"

_STANDARD = ("import os", "from datetime import timedelta")
_IMPORTS = (
    "from torch.testing._internal.common_distributed import (\n    MultiProcessTestCase,\n    requires_gloo,\n)",
    "from torch.testing._internal.common_utils import run_tests",
)
IMPORT_DDP = "from torch.nn.parallel import DistributedDataParallel as DDP"
_TEST_FILE = """\
# Owner(s): ["oncall: distributed"]

{standard}

import torch
import torch.distributed as dist
{imports}


class {name}(MultiProcessTestCase):
    @property
    def world_size(self):
        return {world_size}

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def tearDown(self):
        super().tearDown()
        if os.path.exists(self.file_name):
            os.remove(self.file_name)

    def _init_process_group(self):
        dist.init_process_group(
            "gloo",
            store=dist.FileStore(self.file_name, self.world_size),
            rank=self.rank,
            world_size=self.world_size,
            timeout=timedelta(seconds=60),
        )
        # If a reducer held the last reference, it would end gloo's threads while
        # it has the GIL, which they may be waiting for.
        self.group = dist.group.WORLD

    @requires_gloo()
    def test_{behaviour}(self):
        self._init_process_group()
{body}
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    run_tests()
"""


@dataclass(frozen=True)
class Regression:
    """``python PATH`` runs it. ``suite`` is the file and class of upstream's tests that it belongs in."""

    path: str
    source: str
    suite: str


def on_gloo(
    behaviour: str,
    body: str,
    *,
    suite: str,
    standard: tuple[str, ...] = (),
    imports: tuple[str, ...] = (IMPORT_DDP,),
    world_size: int = 2,
) -> Regression:
    """One test in PyTorch's own harness. ``standard`` and ``imports`` are its imports from Python and from torch."""
    source = _TEST_FILE.format(
        name=behaviour.title().replace("_", "") + "Test",
        behaviour=behaviour,
        body=textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8),
        standard=_sorted_imports(*_STANDARD, *standard),
        imports=_sorted_imports(*_IMPORTS, *imports),
        world_size=world_size,
    )
    return Regression(f"test/distributed/test_{behaviour}.py", source, suite)


def _sorted_imports(*lines: str) -> str:
    return "\n".join(sorted(lines, key=lambda line: (line.startswith("from"), line)))
