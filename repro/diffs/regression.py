"""The test that goes with a change, as a new file of upstream's repository."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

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
    """``python PATH`` runs it."""

    path: str
    source: str


def on_gloo(
    behaviour: str,
    body: str,
    *,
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
    return Regression(f"test/distributed/test_{behaviour}.py", source)


def _sorted_imports(*lines: str) -> str:
    return "\n".join(sorted(lines, key=lambda line: (line.startswith("from"), line)))
