"""One driver a framework, each a module named after it.

The controller imports a driver to ask what it supports, so a driver imports torch only inside ``train``.
"""

from __future__ import annotations

import importlib
import re
from typing import TYPE_CHECKING, Any, Protocol

from ....core.cell import Cell, Framework, Precision
from ....core.outcome import Environment
from ..plan import LOSS_SCALE

if TYPE_CHECKING:
    from ....launch.inside.job import RankContext
    from ..workload import Workload


# The axes that every driver expresses, besides the arguments of DDP.
BASIC_AXES: tuple[str, ...]
BASIC_AXES = ("accumulate_grad_batches", "checkpointing", "optimization", "precision", "workload", "world_size")
BASIC_AXES += ("resume", "loader", "shuffle", "workers")


class Driver(Protocol):
    """``PACKAGES`` must be installed for it. A cell that sets an axis outside ``EXPRESSES`` is unsupported."""

    PACKAGES: tuple[str, ...]
    EXPRESSES: tuple[str, ...]

    def imports(self, environment: Environment) -> tuple[str, ...]:
        """The modules that the fork server should hold for this driver."""

    def unsupported(self, cell: Cell, environment: Environment) -> str:
        """Why this framework cannot express the cell on this stack, or the empty string."""

    def train(self, workload: Workload, cell: Cell, context: RankContext) -> None:
        """Train as the framework's docs teach. The default process group is ready."""


def driver(framework: Framework) -> Driver:
    module: Any = importlib.import_module(f"{__name__}.{framework.value}")
    return module


def release(version: str) -> tuple[int, ...]:
    """Major and minor, without ``packaging``, which an old stack may lack."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def gradient_scaler(cell: Cell, device: str) -> Any:
    import torch

    if cell.precision is not Precision.FP16:
        return None
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler(torch.device(device).type, init_scale=LOSS_SCALE)
    return torch.cuda.amp.GradScaler(init_scale=LOSS_SCALE)
