"""The three things that the matrix asks of a process: survey a workload, train a cell, replay it."""

from __future__ import annotations

import hashlib
import os
import random
import sys
from pathlib import Path
from typing import Any, Callable, Sequence

import torch

from .. import fixes
from ..cell import Buckets, Cell, Traits
from ..launch.inside.rank import seat
from ..trace import TraceWriter, read_trace
from . import drivers, plan
from .builtin_workloads import BUILDERS
from .observer import Observer
from .own_workload import OwnWorkload, WorkloadError, load_factory
from .recorder import Recorder
from .reference import Reference
from .survey import survey
from .workload import Workload, map_tensors

_SURVEYED_BATCHES = 8


def _seed(number: int) -> None:
    random.seed(number)
    torch.default_generator.manual_seed(number)
    if seat().device != "cpu":
        torch.cuda.manual_seed(number)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(number)


def _build(name: str, folders: Sequence[str], count: int) -> Workload:
    """The same workload in every process, set to compute the same numbers in each."""
    # The cache keeps one half-precision copy of a weight, whose gradient then adds up in half precision.
    torch.set_autocast_cache_enabled(False)
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # or accelerate picks its own number
    if seat().device != "cpu":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
    _seed(0)
    if name in BUILDERS:
        return BUILDERS[name](count)
    factory = load_factory(name, folders)
    _seed(0)  # again: only some processes have had to import the module
    return OwnWorkload(factory, count)


def _digests(values: Sequence[Any], trace: TraceWriter) -> list[str]:
    found = []
    for value in values:
        parts: list[str] = []
        map_tensors(lambda tensor, parts=parts: parts.append(trace.store(tensor, keep_values=False).digest), value)
        found.append(hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16] if parts else "")
    return found


def survey_workload(name: str, folders: Sequence[str]) -> tuple[Traits, list[str]]:
    """Also returns the modules of transformers that it loaded, which take seconds if each rank imports them."""
    workload = _build(name, folders, _SURVEYED_BATCHES)
    if isinstance(workload, OwnWorkload):
        distinct = set(_digests(workload.batches, TraceWriter(Path(seat().folder), "survey")))
        if len(workload.batches) < 2 or (len(distinct) < 2 and "" not in distinct):
            raise WorkloadError(
                "all batches are equal, so a missing sync would not show. Give at least two that differ."
            )
    libraries = {type(module).__module__ for module in workload.modules()}
    return survey(workload.to(seat().device)), sorted(name for name in libraries if name.startswith("transformers."))


def train_cell(cell: Cell, folders: Sequence[str], fix_ids: Sequence[str], prepare: Callable[[], None] | None) -> None:
    """Writes the trace ``rank<N>``."""
    workload = _build(cell.workload, folders, plan.batch_count(cell))
    if cell.buckets is Buckets.MANY:
        # Before torch 2.4, bucket_cap_mb does not cap the first bucket, which would hold a small model whole.
        torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 1
    fixes.apply(*fix_ids)
    if prepare:
        prepare()
    with Recorder(TraceWriter(Path(seat().folder), f"rank{seat().rank}")) as recorder:
        if cell.has_own_workload:
            recorder.trace.event("data", digests=_digests(workload.batches, recorder.trace))
        recorder.watch(workload.model)
        observer = Observer(workload, recorder)
        drivers.driver(cell.framework).train(workload, cell, seat())
        observer.finish()


def replay_cell(cell: Cell, folders: Sequence[str], again: bool) -> None:
    """Writes ``replay`` and ``large_batch``, or ``again``: a second replay, with other luck and in another order."""
    folder = Path(seat().folder)
    workload = _build(cell.workload, folders, plan.batch_count(cell))
    replay = TraceWriter(folder, "again" if again else "replay")
    reference = Reference(workload, cell, seat().device, read_trace(folder, "rank0"))
    if cell.has_own_workload:
        replay.event("data", digests=_digests(workload.batches, replay))
    _seed(1 + again)
    luck = torch.get_rng_state(), random.getstate()
    buffers = _digests(list(workload.buffers()), replay) if again else []
    reference.write(replay, None if again else TraceWriter(folder, "large_batch"), backwards=again)
    if again:
        names = [name for name, _ in workload.named_buffers()]
        changed = [n for n, a, b in zip(names, buffers, _digests(list(workload.buffers()), replay)) if a != b]
        drew = not torch.equal(luck[0], torch.get_rng_state()) or luck[1] != random.getstate()
        replay.event("state", drew_random_numbers=drew, changed_buffers=changed)
