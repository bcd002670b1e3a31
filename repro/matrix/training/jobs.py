"""The three things that the matrix asks of a process: measure a workload's traits, train a cell, replay it."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path
from typing import Any, Callable, Sequence

import torch

from ... import fixes
from ...core.cell import Buckets, Cell
from ...core.events.matrix import BatchesBuilt, ReplayEnded
from ...core.trace import TraceWriter
from ...core.traits import Traits
from ...launch.inside.rank import rank_context
from ...record.reference import Reference
from . import drivers, plan
from .builtin_workloads import BUILDERS
from .determinism import make_repeatable, random_state, seed
from .drivers.epochs import checkpoint_folder
from .first_weights import FirstWeights
from .graph_source import graph_of
from .graph_workload import Chain, GraphWorkload
from .histories import batches_taken, ranks_of_one_model, read_history, trace_name
from .observer import Observer
from .own_workload import OwnWorkload, WorkloadError, load_factory
from .replay import CellReplay
from .resume_observer import ResumeObserver
from .traits import MEASURED_RANKS, measure_traits
from .workload import Workload, map_tensors

_MEASURED_BATCHES = 8
_OTHER_WEIGHTS = 0.1  # far above any bound, and small enough for the model to stay finite


def _build(cell: Cell, folders: Sequence[str], count: int, ranks: int) -> Workload:
    """The same workload in every process, set to compute the same numbers in each."""
    make_repeatable(rank_context().device)
    seed(0, rank_context().device)
    name, graph = cell.workload, graph_of(cell)
    if graph:
        return (Chain if cell.is_a_pipeline else GraphWorkload)(graph, count, cell)
    if name in BUILDERS:
        return BUILDERS[name](count, ranks)
    factory = load_factory(name, folders)
    seed(0, rank_context().device)  # again: only some processes have had to import the module
    return OwnWorkload(factory, count)


def _digests(values: Sequence[Any], trace: TraceWriter) -> tuple[str, ...]:
    found = []
    for value in values:
        parts: list[str] = []
        map_tensors(lambda tensor, parts=parts: parts.append(trace.store(tensor, keep_values=False).digest), value)
        found.append(hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16] if parts else "")
    return tuple(found)


def measure_workload(cell: Cell, folders: Sequence[str]) -> tuple[Traits, list[str]]:
    """Also returns the modules of transformers that it loaded, which take seconds if each rank imports them."""
    workload = _build(Cell(workload=cell.workload, pipeline=cell.pipeline), folders, _MEASURED_BATCHES, MEASURED_RANKS)
    if isinstance(workload, OwnWorkload):
        distinct = set(_digests(workload.batches, TraceWriter(Path(rank_context().folder), "traits")))
        if len(workload.batches) < 2 or (len(distinct) < 2 and "" not in distinct):
            raise WorkloadError(
                "all batches are equal, so a missing sync would not show. Give at least two that differ."
            )
    libraries = {type(module).__module__ for module in workload.modules()}
    return measure_traits(workload.to(rank_context().device)), sorted(
        name for name in libraries if name.startswith("transformers.")
    )


def _observer(cell: Cell) -> type[Observer]:
    if cell.is_a_pipeline:
        from .pipeline_observer import PipelineObserver  # old torch has no pipelines

        return PipelineObserver
    return ResumeObserver if cell.resumes else Observer


def train_cell(
    cell: Cell, folders: Sequence[str], fix_ids: Sequence[str], prepare: Callable[[], None] | None, resumed: bool
) -> None:
    """Writes the trace ``rank<N>``, or ``resumed<N>`` if it goes on from that run's save."""
    workload = _build(cell, folders, plan.batch_count(cell), cell.world_size)
    if resumed:  # other weights and other luck, so that only a load can give it the right ones
        seed(1, rank_context().device)
        for parameter in workload.parameters():
            parameter.data.add_(_OTHER_WEIGHTS if parameter.is_floating_point() else 1)
    if cell.buckets is Buckets.MANY and drivers.release(torch.__version__) < (2, 4):
        # Before torch 2.4, bucket_cap_mb does not cap the first bucket, which would hold a small model whole.
        torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 1
    fixes.apply(*fix_ids)
    if prepare:
        prepare()
    with _observer(cell)(
        TraceWriter(Path(rank_context().folder), trace_name(rank_context().rank, resumed)), workload
    ) as observer:
        if cell.has_own_workload:
            observer.trace.write(BatchesBuilt(_digests(workload.batches, observer.trace)))
        drivers.driver(cell.framework).train(workload, cell, rank_context())
        observer.finish(saved=[path.name for path in checkpoint_folder(rank_context()).glob("*")])


def replay_cell(cell: Cell, folders: Sequence[str], again: bool, resumed: bool) -> None:
    """Writes ``replay`` and ``large_batch``, or ``again``: a second replay, with other luck and in another order."""
    folder, device = Path(rank_context().folder), rank_context().device
    workload = _build(cell, folders, plan.batch_count(cell), cell.world_size).to(device)
    trace = TraceWriter(folder, "again" if again else "replay")
    ranks = range(cell.world_size) if cell.resumes else ranks_of_one_model(cell)
    history = [read_history(folder, cell, rank, resumed) for rank in ranks]
    with Reference(trace, workload.model, history[: len(ranks_of_one_model(cell))]) as reference:
        replay = CellReplay(workload, cell, device, reference, batches_taken(history) if cell.resumes else ())
        if cell.has_own_workload:
            trace.write(BatchesBuilt(_digests(workload.batches, trace)))
        seed(1 + again, device)
        if not again:
            first = FirstWeights(workload.model, cell.precision)
            replay.run(TraceWriter(folder, "large_batch"))
            # The verdict does not need this. If a user's model or batches defeat it, compare says so.
            with contextlib.suppress(Exception) if cell.has_own_workload else contextlib.nullcontext():
                replay.measure_at(first)
            return
        luck, before = random_state(device), _buffers(workload, trace)
        replay.run(None, in_reverse=True)
        changed = tuple(name for name, digest in _buffers(workload, trace).items() if digest != before.get(name))
        trace.write(ReplayEnded(drew_random_numbers=luck != random_state(device), changed_buffers=changed))


def _buffers(workload: Workload, trace: TraceWriter) -> dict[str, str]:
    return {name: trace.store(buffer, keep_values=False).digest for name, buffer in workload.named_buffers()}
