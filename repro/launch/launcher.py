"""Runs a function on fresh ranks. The matrix, the reproductions and the ``spawn`` fixture all come through here."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import BadInput, CannotRun
from ..outcome import Attempt, Ending, Environment, Failure, Verdict
from . import devices
from .blame import blame
from .calls import pack, rewritten_modules
from .group import Group, RankReport
from .inside.job import Job, Named, Seat
from .server import ForkServer, environment_for

DEFAULT_TIMEOUT = 120.0
_TORCH = ("torch", "torch.distributed")
# DDP and the optimizers import these on first use, which would cost every rank a second. Old torch lacks them.
_WARM = ("torch._dynamo", "torch.distributed._shard", "numpy.random")
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


class Cancelled(Exception):
    """The launcher was cancelled while a job ran in this thread."""


@dataclass(frozen=True)
class Launch:
    """What became of a job. The rank to blame is the first of ``failures``."""

    reports: tuple[RankReport, ...]
    failures: tuple[Failure, ...]

    def values(self) -> list[Any]:
        """Each rank's return value."""
        results = [report.result for report in self.reports]
        assert not self.failures, self.failures[0].text
        return [pickle.loads(result) for result in results if isinstance(result, bytes)]

    def failed(self) -> Attempt | None:
        """The ``crash`` or ``hang``, if there was one."""
        if not self.failures:
            return None
        first = self.failures[0]
        if first.ending is Ending.STUCK:
            return Attempt(Verdict.HANG, first.message, failures=self.failures)
        return Attempt(Verdict.CRASH, f"rank {first.rank}: {first.text}", failures=self.failures)

    @property
    def log(self) -> str:
        """All output, with each line labelled by its rank."""
        return "".join(labelled(report.rank, report.stdout + report.stderr) for report in self.reports)


def labelled(rank: int, text: str) -> str:
    return "".join(f"[rank {rank}] {line}\n" for line in text.splitlines())


class Launcher:
    """Owns a fork server, which starts with the first job. Several threads may run jobs at once.

    ``python`` is the interpreter of another stack, which need not have this package. ``environ`` is added
    to the environment of the server and the ranks. ``notify`` is told if ranks cannot be forked.
    """

    def __init__(
        self,
        backend: str = "auto",
        python: Path | None = None,
        environ: Mapping[str, str] | None = None,
        notify: Callable[[str], None] = lambda message: print(message, file=sys.stderr),
    ) -> None:
        self._wanted, self._python, self._environ, self._notify = backend, python, environ or {}, notify
        self._lock = threading.RLock()
        self._server: ForkServer | None = None
        self._scratch: Path | None = None
        self._machine: tuple[Environment, tuple[devices.Gpu, ...]] | None = None
        self._announced = self._cancelled = False
        self._interrupt, self._interrupter = os.pipe()

    def __enter__(self) -> Launcher:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        if self._server:
            self._server.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
        os.close(self._interrupt)
        os.close(self._interrupter)

    def cancel(self) -> None:
        """End every job, now and later, with ``Cancelled``."""
        self._cancelled = True
        os.write(self._interrupter, b"!")

    @property
    def environment(self) -> Environment:
        stack, gpus = self._describe()
        backend = devices.choose_backend(self._wanted, gpus)
        device = f"cuda ({', '.join(sorted({gpu.name for gpu in gpus}))})" if backend == "nccl" else "cpu"
        return dataclasses.replace(stack, backend=backend, device=device)

    @property
    def slots(self) -> int:
        """How many ranks fill this machine. On CPU a rank often waits for its peers, so a core has room for two."""
        return len(self._describe()[1]) if self.environment.backend == "nccl" else 2 * devices.cores()

    def preload(self, required: Iterable[str] = (), optional: Iterable[str] = ()) -> ForkServer:
        """Import modules in the server, so that no rank has to. Raises ``CannotRun`` if a required one fails."""
        with self._lock:
            if not (self._server and self._server.alive):
                if self._server:
                    self._server.close()
                environ = environment_for(self._python, self._environ)
                self._server = ForkServer(self._python or Path(sys.executable), self._root(), environ)
            server = self._server
        for module, error in server.preload([*_TORCH, *required]).items():
            where = self._python or sys.executable
            raise CannotRun(f"{where} cannot import {module}. Install or repair it there. The error:\n{error}")
        server.preload([*_WARM, *optional])
        if server.hazard and not self._announced:
            self._announced = True
            self._notify(f"ddp-repro: ranks start with spawn, which is slower than fork: {server.hazard}")
        return server

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        """A folder for the files of a job, which is removed even if this process is killed."""
        folder = Path(tempfile.mkdtemp(prefix="", dir=self._root()))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        world_size: int = 2,
        timeout: float = DEFAULT_TIMEOUT,
        backend: str | None = None,
        folder: Path | None = None,
        group: bool = True,
    ) -> Launch:
        """Call ``function(*args)`` on each rank. A rank finds ``folder`` and its device in ``inside.rank.seat()``.

        Give the function as ``Named`` if importing its module here would import torch.
        """
        if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
            raise BadInput(f"world_size is {world_size!r}; it must be a whole number from 1")
        if not timeout > 0:
            raise BadInput(f"timeout is {timeout!r}; it must be a number of seconds above 0")
        call = pack(function, args)
        backend = backend or self._wanted
        backend = "gloo" if backend == "gloo" else devices.choose_backend(backend, self._describe()[1])
        modules = () if self._python or isinstance(function, Named) else rewritten_modules()
        reports = self.carry_out(Job(call, world_size, backend, timeout, group, modules), folder)
        self._check_cancelled()
        return Launch(tuple(reports), blame(reports, timeout))

    def carry_out(self, job: Job, folder: Path | None) -> list[RankReport]:
        for _ in range(2):
            with self.ranks(job, range(job.world_size), folder) as group:
                group.watch(job.timeout, self._interrupt)
                reports = group.finish()
            if group.started or not group.server_died:  # a server that died between jobs is no fault of this one
                break
        return reports

    @contextlib.contextmanager
    def ranks(self, job: Job, ranks: Sequence[int], folder: Path | None) -> Iterator[Group]:
        """Start some of a job's ranks on this machine."""
        self._check_cancelled()
        server = self.preload(optional=["pytest"] if job.modules else [])
        with contextlib.ExitStack() as stack:
            gpus: Sequence[devices.Gpu] = ()
            if job.backend == "nccl":
                gpus = stack.enter_context(devices.lease(self._describe()[1], len(ranks), self._check_cancelled))
            own = stack.enter_context(self.folder())
            group = stack.enter_context(Group(server, own))
            group.start(self._seats(job, ranks, gpus, folder or own))
            yield group

    def _seats(self, job: Job, ranks: Sequence[int], gpus: Sequence[devices.Gpu], folder: Path) -> Iterator[Seat]:
        shared = environment_for(self._python, self._environ)
        path = None if self._python else tuple(sys.path)
        if job.store is None or job.store.host == "localhost" or job.store.host.startswith("127."):
            shared |= {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK, "MASTER_ADDR": "127.0.0.1"}
        for local_rank, rank in enumerate(ranks):
            device, environ = devices.place(local_rank, len(ranks), gpus)
            if job.group:
                environ |= {"RANK": str(rank), "WORLD_SIZE": str(job.world_size)}
                environ |= {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(len(ranks))}
            yield Seat(job, rank, device, str(folder), os.getcwd(), shared | environ, path)

    def _root(self) -> Path:
        with self._lock:
            self._scratch = self._scratch or Path(tempfile.mkdtemp(prefix="ddp-"))
            self._scratch.mkdir(mode=0o700, exist_ok=True)
            return self._scratch

    def _check_cancelled(self) -> None:
        if self._cancelled:
            raise Cancelled

    def _describe(self) -> tuple[Environment, tuple[devices.Gpu, ...]]:
        if self._machine is None:
            # In a rank, because finding the GPUs starts CUDA.
            describe = Named(".launch.inside.machine:describe")
            launch = self.run(describe, world_size=1, backend="gloo", group=False)
            if launch.failures:
                raise CannotRun(f"torch does not work on this machine: {launch.failures[0].text}")
            stack, found = launch.values()[0]
            self._machine = stack, devices.visible_gpus(found, environment_for(self._python, self._environ))
        return self._machine
