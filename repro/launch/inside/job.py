"""What the controller and a rank agree on."""

from __future__ import annotations

import importlib
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping

PICKLE_PROTOCOL = 4  # the two ends may be different Pythons
REQUEST_BYTES = 4096
STACK_SIGNAL = signal.SIGUSR2  # Lightning takes SIGUSR1 under Slurm


@dataclass(frozen=True)
class Named:
    """A function that only the rank imports, as ``module:function``. A leading dot means this package."""

    name: str

    def __call__(self, *args: Any) -> Any:
        module, function = self.name.split(":")
        return getattr(importlib.import_module(module, __name__.split(".")[0]), function)(*args)


@dataclass(frozen=True)
class Store:
    """A corner of torchrun's store, where ranks without a shared disk meet."""

    host: str
    port: int
    prefix: str


@dataclass(frozen=True)
class Job:
    """One function call on every rank.

    ``call`` is the pickled function and arguments. Without ``group`` there is no process group.
    ``modules`` are test modules by path, which the rank loads with pytest's assertion rewriting.
    ``defaults`` are environment variables that the user's own override.

    On NCCL, a ``small`` job shares GPUs with other jobs, and in a ``crowded`` one several torchrun agents place
    ranks on one GPU. On gloo, the GPUs are hidden unless the job ``sees_gpus``.
    """

    call: bytes
    world_size: int
    backend: str
    timeout: float
    group: bool = True
    modules: tuple[tuple[str, str], ...] = ()
    store: Store | None = None
    defaults: Mapping[str, str] = field(default_factory=dict)
    small: bool = False
    crowded: bool = False
    sees_gpus: bool = False


@dataclass(frozen=True)
class RankContext:
    """One rank's part in a job, on the machine that runs it. ``folder`` is for the files that it makes."""

    job: Job
    rank: int
    device: str
    folder: str
    cwd: str
    environ: Mapping[str, str]
    path: tuple[str, ...] | None


@dataclass(frozen=True)
class Raised:
    type: str
    message: str
    traceback: str
    time: float
    pickled: bytes | None = None


@dataclass(frozen=True)
class RankFiles:
    """Files, not pipes or shared memory: they outlive the rank, and have no size at which they block."""

    folder: Path
    rank: int

    @property
    def context(self) -> Path:
        return self.folder / f"{self.rank}.context"

    @property
    def result(self) -> Path:
        return self.folder / f"{self.rank}.result"

    @property
    def collectives(self) -> Path:
        return self.folder / f"{self.rank}.collectives"

    @property
    def stack(self) -> Path:
        return self.folder / f"{self.rank}.stack"
