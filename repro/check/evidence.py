"""All that a rule may read."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..core import parity
from ..core.events import Event
from ..core.events.model import Wrapped
from ..core.events.updates import InnerLoopSeen, StepBegan
from ..core.trace import Step, Stored, Trace
from . import wholes
from .step_alignment import AfterJoin, line_up
from .watched import WatchedJob
from .windows import Window, Windows, windows_of

_Kind = TypeVar("_Kind", bound=Event)
_Result = TypeVar("_Result")


@dataclass(frozen=True, eq=False)
class Evidence:
    """``steps`` has, for each step that all ranks took together, every rank's window.

    ``private`` are the parameters of optimizers that are each rank's own affair. ``after_join`` are the steps that
    only some ranks took, under ``Join``. In ``traces`` and in the windows, sharded tensors are whole.
    """

    job: WatchedJob
    traces: tuple[Trace, ...]
    steps: tuple[Windows, ...]
    world: int
    private: frozenset[str]
    after_join: tuple[AfterJoin, ...] = ()

    def of(self, kind: type[_Kind], before: int | None = None) -> list[_Kind]:
        """Every rank's events of this kind, in order of their steps: all, or those before the step of this number."""
        found = [pair for trace in self.traces for pair in trace.with_steps(kind) if before is None or pair[0] < before]
        return [event for _, event in sorted(found, key=lambda pair: pair[0])]

    @functools.cached_property
    def windows(self) -> list[Window]:
        """Of every step and rank."""
        return list(itertools.chain.from_iterable(self.steps))

    def on_rank(self, index: int) -> list[Window]:
        return [windows[index] for windows in self.steps]


def derived(compute: Callable[[Evidence], _Result]) -> Callable[[Evidence], _Result]:
    """For what several rules ask of the evidence: it is computed when the first one asks, and kept."""
    results: weakref.WeakKeyDictionary[Evidence, _Result] = weakref.WeakKeyDictionary()

    @functools.wraps(compute)
    def once(evidence: Evidence) -> _Result:
        if evidence not in results:
            results[evidence] = compute(evidence)
        return results[evidence]

    return once


def agree(tensors: Iterable[Mapping[str, Stored | None]]) -> bool:
    """Whether every rank holds these values."""
    return parity.compare_ranks([Trace((Step(held),)) for held in tensors])[0].holds


def agree_on(name: str, tensors: Iterable[Mapping[str, Stored | None]]) -> bool:
    return agree({name: held.get(name)} for held in tensors)


def _private_steps(traces: Sequence[Trace]) -> list[StepBegan]:
    """Steps on an inner loop's tensors, or on a probe that only some ranks train."""
    wrapped: set[str] = set()
    inner_loops: set[str | None] = set()
    lines_by_rank, steps = [], []
    for trace in traces:
        for wrap in trace.of(Wrapped):
            wrapped.update(wrap.parameters)
        for loop in trace.of(InnerLoopSeen):
            inner_loops.add(loop.location)
        steps += trace.of(StepBegan)
        lines_by_rank.append({began.built for began in trace.of(StepBegan)})
    if not wrapped:
        return []
    common = set.intersection(*lines_by_rank) - inner_loops
    private = []
    for began in steps:
        if wrapped.isdisjoint(began.trainable) and began.built not in common:
            private.append(began)
    return private


@functools.lru_cache(maxsize=4)  # the launches of one check
def arrange(job: WatchedJob) -> Evidence:
    traces = wholes.traces_of(job.ranks)
    lines: set[str | None] = set()
    names: set[str] = set()
    for began in _private_steps(traces):
        lines.add(began.built)
        names.update(began.trainable)
    steps, after_join = line_up([windows_of(trace, position, lines) for position, trace in enumerate(traces)], traces)
    return Evidence(job, traces, steps, job.ranks[0].world if job.ranks else 0, frozenset(names), after_join)
