"""A rank's trace, arranged by optimizer step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..trace import Step, Stored, Trace


@dataclass(frozen=True)
class Term:
    """A sum or a mean in the loss. ``gradient`` is what it is multiplied by, without the scaler's factor.

    It is not ``certain`` to be a term if that multiplier is itself trained, and may depend on the batch.
    ``divided`` is the part of the multiplier that was written as a division.
    """

    kind: str
    mean: bool
    count: float
    inside: float
    gradient: float
    location: str | None
    certain: bool
    divided: float
    coarse: bool = False

    @property
    def weight(self) -> float:
        """Of one item."""
        return self.gradient * self.inside / (self.count if self.mean and self.count else 1)


@dataclass(frozen=True, eq=False)
class Backward:
    """``own`` came from this rank's samples. ``carried`` and ``after`` are the gradients held before and after."""

    number: int
    location: str | None
    callers: Sequence[str]
    own: Mapping[str, Stored]
    after: Mapping[str, Stored]
    wrappers: Mapping[str, Mapping[str, Any]]
    optimizers: int
    scale: float
    collectives: Mapping[str, str | None]
    terms: Sequence[Term]
    factors: Sequence[float]
    divisors: Sequence[float]
    constants: Sequence[float]
    coupled: bool
    carried: Mapping[str, Stored] = field(default_factory=dict)
    inputs: Sequence[Mapping[str, Any]] = ()
    first_layer: Mapping[str, Any] | None = None
    loader: int | None = None

    @property
    def leading(self) -> Term | None:
        return max(self.terms, key=lambda term: term.gradient, default=None)

    @property
    def loss_location(self) -> str | None:
        return (self.leading and self.leading.location) or self.location


@dataclass(frozen=True)
class Clip:
    """``after`` is the number of the backward before it."""

    after: int
    location: str | None
    limit: float
    scale: float
    scale_read: bool
    gradients: Mapping[str, Stored] | None


@dataclass(frozen=True)
class Window:
    """One optimizer step on one rank.

    ``backwards`` ran since the step before. ``sources`` are, for each parameter, the backwards that are still in its
    gradient, whenever they ran. ``last`` is the latest backward of all.
    """

    number: int
    step: Step
    backwards: Sequence[Backward]
    sources: Mapping[str, Sequence[Backward]]
    last: Backward | None
    clips: Sequence[Clip]
    dropped: Sequence[Mapping[str, Any]]
    location: str | None
    built: str | None
    trainable: Sequence[str]
    coarse: bool
    sharded: bool
    in_backward: bool
    collectives: Mapping[str, str | None]
    compiled: bool

    @property
    def micro_batches(self) -> list[Backward]:
        used = {backward for name in self.step.gradients for backward in self.sources.get(name, ())}
        return sorted(used, key=lambda backward: backward.number)


@dataclass(frozen=True)
class Evidence:
    """``steps`` has, for each step that all ranks took together, every rank's window.

    ``private`` are the parameters of optimizers that are each rank's own affair.
    """

    traces: Sequence[Trace]
    steps: Sequence[Sequence[Window]]
    world: int
    private: frozenset[str]

    def events(self, kind: str) -> list[tuple[int, Mapping[str, Any]]]:
        """From every rank, in order of the steps taken before them."""
        found = [(event.step, event.values) for trace in self.traces for event in trace.of_kind(kind)]
        return sorted(found, key=lambda pair: pair[0])


def backward_from(number: int, values: Mapping[str, Any]) -> Backward:
    terms = [Term(**{**term, "gradient": term["gradient"] / values["scale"]}) for term in values["terms"]]
    return Backward(**{**values, "number": number, "terms": terms})


def _windows(trace: Trace, private: set[str | None]) -> list[Window]:
    windows: list[Window] = []
    sources: dict[str, list[Backward]] = {}
    backwards: list[Backward] = []
    clips: list[Clip] = []
    dropped: list[Mapping[str, Any]] = []
    last, count, begun = None, 0, 0
    for event in trace.events:
        if event.kind == "out_of_inputs":  # under Join, the ranks' steps no longer line up after this
            break
        if event.kind == "backward":
            count += 1
            last = backward_from(count, event.values)
            backwards.append(last)
            sources = {name: earlier for name, earlier in sources.items() if name in last.carried}
            sources |= {name: [*sources.get(name, ()), last] for name in last.own}
        elif event.kind == "clip":
            clips.append(Clip(count, **event.values))
        elif event.kind == "dropped":
            dropped.append(event.values)
        elif event.kind == "begin" and begun == event.step < len(trace.steps):
            begun += 1
            step = trace.steps[event.step]
            if event.values["built"] not in private:
                windows.append(Window(len(windows) + 1, step, backwards, sources, last, clips, dropped, **event.values))
                backwards, clips, dropped = [], [], []
    return windows


def _private_optimizers(traces: Sequence[Trace]) -> tuple[set[str | None], set[str]]:
    """The lines that build them, and what they hold: an inner loop's tensors, or a probe that one rank trains."""
    begins = [[event.values for event in trace.of_kind("begin")] for trace in traces]
    wrapped = {name for trace in traces for event in trace.of_kind("wrap") for name in event.values["parameters"]}
    inner = {event.values["location"] for trace in traces for event in trace.of_kind("inner_loop")}
    lines, names = set(), set()
    for begin in (begin for rank in begins for begin in rank):
        everywhere = all(any(other["built"] == begin["built"] for other in rank) for rank in begins)
        if wrapped and wrapped.isdisjoint(begin["trainable"]) and (begin["built"] in inner or not everywhere):
            lines.add(begin["built"])
            names.update(begin["trainable"])
    return lines, names


def arrange(traces: Sequence[Trace], world: int) -> Evidence:
    lines, names = _private_optimizers(traces)
    return Evidence(traces, list(zip(*(_windows(trace, lines) for trace in traces))), world, frozenset(names))
