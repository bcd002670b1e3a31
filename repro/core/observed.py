"""What the ranks of a cell really did, arranged for the evidence of each axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from .events.matrix import BackwardEnded, BatchTaken, TrainingEnded
from .trace import Trace


@dataclass(frozen=True)
class ObservedRank(TrainingEnded):
    """``backwards`` has those of each optimizer step, and ``samples`` the numbers of its batches."""

    backwards: tuple[tuple[BackwardEnded, ...], ...]
    samples: tuple[tuple[int, ...], ...]
    loss_scale: float

    @property
    def backward_count(self) -> int:
        return sum(map(len, self.backwards))

    @property
    def checkpointing(self) -> str:
        """Whether layers ran again during a backward, and if so, whether inside a nested one.

        The first step does not count, as a workaround may need it to see that its setting is called for.
        """
        every = sum(self.backwards[1:] or self.backwards, ())
        if not any(backward.recomputed for backward in every):
            return "none"
        return "reentrant" if any(backward.reentered for backward in every) else "non_reentrant"


@dataclass(frozen=True)
class Observed:
    ranks: tuple[ObservedRank, ...]

    @classmethod
    def of(cls, traces: Sequence[Trace]) -> Observed:
        return cls(tuple(map(_observe, traces)))

    @property
    def last_step(self) -> list[tuple[BackwardEnded, ...]]:
        """Each backward of the step that is past every warm-up, on the ranks that still trained then."""
        most = max(rank.backward_count for rank in self.ranks)
        return list(zip(*(rank.backwards[-1] for rank in self.ranks if rank.backward_count == most)))


def samples_of(trace: Trace) -> tuple[tuple[int, ...], ...]:
    """The batches of each optimizer step. They are recorded only where a loader chooses them."""
    samples = []
    for step in range(len(trace.steps)):
        samples.append(tuple(taken.index for taken in trace.of(BatchTaken, step)))
    return tuple(samples)


def _observe(trace: Trace) -> ObservedRank:
    (ended,) = trace.of(TrainingEnded)
    backwards = []
    for step in range(len(trace.steps)):
        backwards.append(tuple(trace.of(BackwardEnded, step)))
    loss_scale = trace.steps[0].loss_scale if trace.steps else 1.0
    return ObservedRank(**vars(ended), backwards=tuple(backwards), samples=samples_of(trace), loss_scale=loss_scale)
