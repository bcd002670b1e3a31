"""One driver a framework, each a module named after it.

The controller imports a driver to ask what it supports, so a driver imports torch only inside ``train``.
"""

from __future__ import annotations

import importlib
import re
from typing import TYPE_CHECKING, Any, Protocol

from ...cell import Buckets, Cell, Framework, Precision
from ...outcome import Environment
from ..plan import LOSS_SCALE, TINY_BUCKET_MB

if TYPE_CHECKING:
    from ...launch.inside.job import Seat
    from ..workload import Workload


class Driver(Protocol):
    def imports(self, environment: Environment) -> tuple[str, ...]:
        """The modules that the fork server should hold for this driver."""

    def unsupported(self, cell: Cell, environment: Environment) -> str:
        """Why this framework cannot express the cell on this stack, or the empty string."""

    def train(self, workload: Workload, cell: Cell, seat: Seat) -> None:
        """Train as the framework's docs teach. The default process group is ready."""


def driver(framework: Framework) -> Driver:
    module: Any = importlib.import_module(f"{__name__}.{framework.value}")
    return module


def release(version: str) -> tuple[int, ...]:
    """Major and minor, without ``packaging``, which an old stack may lack."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def ddp_options(cell: Cell) -> dict[str, Any]:
    options: dict[str, Any] = {"static_graph": cell.static_graph, "find_unused_parameters": cell.find_unused_parameters}
    return {**options, "bucket_cap_mb": TINY_BUCKET_MB} if cell.buckets is Buckets.MANY else options


def gradient_scaler(cell: Cell, device: str) -> Any:
    import torch

    if cell.precision is not Precision.FP16:
        return None
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler(torch.device(device).type, init_scale=LOSS_SCALE)
    return torch.cuda.amp.GradScaler(init_scale=LOSS_SCALE)
