"""How each step's synced gradient is made up of the ranks' own, for as long as that can be told."""

from __future__ import annotations

from dataclasses import dataclass

from ...core.events.model import CommHookRegistered
from ..evidence import Evidence, agree, derived
from ..replay import Fit, Replay
from ..windows import Windows
from .agreement import agreement, exempt


@dataclass(frozen=True)
class FittedStep:
    windows: Windows
    fit: Fit


@dataclass(frozen=True)
class Fits:
    """``steps`` are those that add up, until the ranks part or one does not.

    The step that does not add up has ``unseen`` gradients that came from no backward, or else it is the ``misfit``,
    perhaps because the line ``early_clip`` clipped a part of its gradient.
    """

    steps: tuple[FittedStep, ...]
    unseen: tuple[str, ...] = ()
    misfit: FittedStep | None = None
    early_clip: str | None = None

    @property
    def complete(self) -> bool:
        return not self.unseen and not self.misfit


@derived
def _hooked(evidence: Evidence) -> bool:
    return bool(evidence.of(CommHookRegistered))


def replay(evidence: Evidence, windows: Windows) -> Replay:
    """Not kept, because it holds the step's gradients in memory."""
    return Replay(windows, exempt(evidence), coarse=_hooked(evidence))


def _early_clip(windows: Windows) -> str | None:
    """The line that clips a gradient which is not yet the whole step's."""
    last = windows[0].last
    for clips in zip(*(window.clips for window in windows)):
        partial = last is not None and clips[0].after < last.number
        if partial or (clips[0].gradients and not agree(clip.gradients or {} for clip in clips)):
            return clips[0].location
    return None


@derived
def fits(evidence: Evidence) -> Fits:
    steps: list[FittedStep] = []
    for windows in evidence.steps[: agreement(evidence).steps]:
        replayed = None if windows[0].step.skipped else replay(evidence, windows)
        if not replayed or replayed.empty:
            continue
        if replayed.unseen:
            return Fits(tuple(steps), unseen=tuple(replayed.unseen))
        step = FittedStep(windows, replayed.fit())
        holds = step.fit.measure.holds
        # Clipping each rank's gradient scales it, so it can pass for a script that weighs its ranks.
        early_clip = _early_clip(windows) if not holds or step.fit.weighs_ranks else None
        if early_clip or not holds:
            return Fits(tuple(steps), misfit=step, early_clip=early_clip)
        steps.append(step)
    return Fits(tuple(steps))
