"""Runs a function on fresh ranks. The matrix, the reproductions and the ``spawn`` fixture all come through here."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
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

from ..core.errors import BackendBroken, BadInput, CannotRun
from ..core.outcome import REHEARSAL, Attempt, Ending, Environment, Failure, Verdict
from . import deadlocks, devices, disk
from .blame import blame
from .calls import pack, rewritten_modules
from .group import Group, RankReport
from .inside import rehearsal
from .inside.job import Job, Named, RankContext
from .inside.machine import Cards
from .server import ForkServer, environment_for
from .supervisor import supervise

DEFAULT_TIMEOUT = 120.0
PREFLIGHT_VARIABLE = "DDP_REPRO_PREFLIGHT_SECONDS"
# CUDA and NCCL start in a few seconds. With the imports before it, a hang is then reported within a minute.
_PREFLIGHT_SECONDS = 30
_TORCH = ("torch", "torch.distributed")
# DDP and the optimizers import these on first use, which would cost every rank a second. Old torch lacks them.
_WARM = ("torch._dynamo", "torch.distributed._shard", "numpy.random")
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_MACHINE = ".launch.inside.machine"

_Place = tuple[str, dict[str, str]]  # a rank's device, and the environment variables that go with it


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
        cause = f"\ncaused by {first.cause}" if first.cause else ""
        return Attempt(Verdict.CRASH, f"rank {first.rank}: {first.text.rstrip()}{cause}", failures=self.failures)

    @property
    def log(self) -> str:
        """All output, with each line labelled by its rank."""
        return "".join(labelled(report.rank, report.stdout + report.stderr) for report in self.reports)


def labelled(rank: int, text: str) -> str:
    return "".join(f"[rank {rank}] {line}\n" for line in text.splitlines())


def preflight_seconds() -> float:
    """How long the driver and the backend get for their first answer."""
    text = os.environ.get(PREFLIGHT_VARIABLE, str(_PREFLIGHT_SECONDS))
    if not text.isdecimal() or not int(text):
        raise BadInput(f"{PREFLIGHT_VARIABLE} is {text!r}. Set it to a whole number of seconds above 0, or unset it.")
    return float(text)


def _deadlock_watch(job: Job) -> deadlocks.DeadlockDetector | None:
    """Only of a built-in workload is it known that it never sleeps, and that no call of it takes long."""
    if not (job.small and job.group) or job.store:
        return None
    return deadlocks.AllAsleep() if job.backend == "gloo" else deadlocks.AllStandingStill(preflight_seconds())


class Launcher:
    """Owns a fork server, which starts with the first job. Several threads may run jobs at once.

    ``python`` is the interpreter of another stack, which need not have this package. ``environ`` is added
    to the environment of the server and the ranks. ``notify`` is told if ranks cannot be forked.

    ``room_for_small_ranks`` is what the preflight found. Until then, each job has its GPUs to itself.
    """

    nodes = 1

    def __init__(
        self,
        backend: str = "auto",
        python: Path | None = None,
        environ: Mapping[str, str] | None = None,
        notify: Callable[[str], None] = lambda message: print(message, file=sys.stderr),
    ) -> None:
        self._wanted, self._python, self._environ, self._notify = backend, python, dict(environ or {}), notify
        # Another stack is on a GPU only if asked: an old CUDA build has no kernels for a new card.
        if python and backend in ("auto", "gloo"):
            self._wanted = "gloo"
            self._environ |= devices.HIDDEN
        self.room_for_small_ranks = 0
        self._lock = threading.RLock()
        self._server: ForkServer | None = None
        self._scratch: Path | None = None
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
        stack, backend = self._stack, self._choose(self._wanted)
        if backend == "nccl":
            device = f"cuda ({', '.join(sorted({gpu.name for gpu in self.gpus}))})"
        else:
            device = REHEARSAL if rehearsal.wanted(self._variables()) else "cpu"
        return dataclasses.replace(stack, backend=backend, device=device)

    @property
    def gpus(self) -> tuple[devices.Gpu, ...]:
        """This machine's. Finding them starts CUDA in a rank, so ask only on NCCL."""
        return devices.visible_gpus(self._cards.usable, self._variables())

    @property
    def gpu_count(self) -> int:
        """How many GPUs a job can spread over, on all nodes."""
        return len(self.gpus) if self.environment.backend == "nccl" else 0

    @property
    def slots(self) -> int:
        """How many small ranks fill this machine."""
        if self.environment.backend == "gloo":
            return 2 * devices.cores()  # a rank often waits for its peers
        # NCCL waits by spinning, so each rank wants a core.
        return max(len(self.gpus), min(self.room_for_small_ranks, self.room_in_shared_memory, devices.cores()))

    @functools.cached_property
    def room_in_shared_memory(self) -> int:
        """In ranks of NCCL. It is first asked before this launcher has any, so their shares are not counted twice."""
        return devices.ranks_in_shared_memory()

    def preload(self, required: Iterable[str] = (), optional: Iterable[str] = ()) -> ForkServer:
        """Import modules in the server, so that no rank has to. Raises ``CannotRun`` if a required one fails."""
        with self._lock:
            if not (self._server and self._server.alive):
                if self._server:
                    self._server.close()
                self._server = ForkServer(self._python or Path(sys.executable), self._root(), self._variables())
            server = self._server
        for module, error in server.preload([*_TORCH, *required], () if self._python else sys.path).items():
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
        **placement: Any,
    ) -> Launch:
        """Call ``function(*args)`` on each rank. A rank finds ``folder`` and its device in ``rank_context()``.

        Give the function as ``Named`` if importing its module here would import torch. ``placement`` sets
        further fields of the ``Job``.
        """
        if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
            raise BadInput(f"world_size is {world_size!r}; it must be a whole number from 1")
        if not timeout > 0:
            raise BadInput(f"timeout is {timeout!r}; it must be a number of seconds above 0")
        call = pack(function, args)
        backend = self._choose(backend or self._wanted)
        modules = () if self._python or isinstance(function, Named) else rewritten_modules()
        reports = self.carry_out(Job(call, world_size, backend, timeout, group, modules, **placement), folder)
        self._check_cancelled()
        failures = blame(reports, timeout)
        if failures:
            disk.require_room(self._root())
        return Launch(tuple(reports), failures)

    def carry_out(self, job: Job, folder: Path | None) -> list[RankReport]:
        for _ in range(2):
            with self.ranks(job, range(job.world_size), folder, self._interrupt) as group:
                supervise(group, job.timeout)
                reports = group.finish()
            if group.started or not group.server_died:  # a server that died between jobs is no fault of this one
                break
        return reports

    @contextlib.contextmanager
    def ranks(self, job: Job, ranks: Sequence[int], folder: Path | None, interrupt: int) -> Iterator[Group]:
        """Start some of a job's ranks on this machine."""
        self._check_cancelled()
        server = self.preload(optional=["pytest"] if job.modules else [])
        with contextlib.ExitStack() as stack:
            places = self._places(job, ranks, stack)
            own = stack.enter_context(self.folder())
            group = stack.enter_context(Group(server, own, interrupt, _deadlock_watch(job)))
            group.start(self._contexts(job, dict(zip(ranks, places)), folder or own))
            yield group

    def _places(self, job: Job, ranks: Sequence[int], held: contextlib.ExitStack) -> list[_Place]:
        if job.backend == "gloo":
            # Adam and Lightning start CUDA if they see a GPU.
            return [("cpu", {} if job.sees_gpus else devices.HIDDEN)] * len(ranks)
        if job.store:
            # A scheduler has given each node its GPUs. With leases, two agents on one would wait for each other.
            return devices.place(ranks, self.gpus[: len(ranks)], job.crowded)
        small = job.small and self.room_for_small_ranks > 0
        leased = held.enter_context(devices.lease(self.gpus, len(ranks), self._check_cancelled, small))
        if job.group:
            held.enter_context(
                devices.lease_shared_memory(len(ranks), self.room_in_shared_memory, self._check_cancelled)
            )
        return devices.place(ranks, leased)

    def _contexts(self, job: Job, places: Mapping[int, _Place], folder: Path) -> Iterator[RankContext]:
        shared = {**job.defaults, **self._variables()}
        path = None if self._python else tuple(sys.path)
        if job.store is None or job.store.host == "localhost" or job.store.host.startswith("127."):
            shared |= {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK, "MASTER_ADDR": "127.0.0.1"}
        for local_rank, (rank, (device, placed)) in enumerate(places.items()):
            environ = shared | placed
            if job.group:
                environ |= {"RANK": str(rank), "WORLD_SIZE": str(job.world_size)}
                environ |= {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(len(places))}
            yield RankContext(job, rank, device, str(folder), os.getcwd(), environ, path)

    def _variables(self) -> dict[str, str]:
        return environment_for(self._python, self._environ)

    def _root(self) -> Path:
        with self._lock:
            self._scratch = self._scratch or Path(tempfile.mkdtemp(prefix="ddp-"))
            self._scratch.mkdir(mode=0o700, exist_ok=True)
            return self._scratch

    def _check_cancelled(self) -> None:
        if self._cancelled:
            raise Cancelled

    def _choose(self, backend: str) -> str:
        return devices.choose_backend(backend, lambda: self._cards)

    @functools.cached_property
    def _stack(self) -> Environment:
        launch = self.run(Named(f"{_MACHINE}:describe_stack"), world_size=1, backend="gloo", group=False)
        if launch.failures:
            raise CannotRun(f"torch does not work on this machine: {launch.failures[0].text}")
        return launch.values()[0]

    @functools.cached_property
    def _cards(self) -> Cards:
        find = Named(f"{_MACHINE}:find_cards")
        launch = self.run(find, world_size=1, timeout=preflight_seconds(), backend="gloo", group=False, sees_gpus=True)
        if launch.failures:
            raise BackendBroken(
                f"CUDA does not start on this machine: {launch.failures[0].text}\n"
                f"Check that nvidia-smi works, and shows the CUDA version of this torch or a later one. If CUDA is "
                f"only slow to start, raise {PREFLIGHT_VARIABLE}. To run on CPU, use --backend gloo."
            )
        return launch.values()[0]
