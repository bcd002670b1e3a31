"""Faults between a backward and its step. One process would share them, so the first rank is enough."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy

from ...catalogue.entries.precision import clip_before_unscale
from ...catalogue.entries.training_loop import gradients_leak_between_optimizers, gradients_not_zeroed
from ...core.events.backward import BackwardRan
from ..evidence import Evidence
from ..finding import Doubt, Finding, Gap
from ..rule import Found, RuleGroup, rule
from ..windows import Window

# A script that allows for the scale multiplies its limit by it, and hardly any limit is below 0.01.
_SMALLEST_LIMIT = 0.01
# Of its norm. A gradient that was scaled down by more than rounding is a momentum of the script's own.
_KEPT_WHOLE = 0.999
# The cosine between two losses' gradients. Losses that are meant to add up may be unrelated, but do not keep opposing.
_OPPOSED = -0.2
_FEWEST_LEAKS = 3  # a single batch can oppose another by chance


@rule(RuleGroup.UPDATES)
def clipped_while_scaled(evidence: Evidence) -> Iterator[Found]:
    for window in evidence.on_rank(0):
        for clip in window.clips:
            allowed_for = clip.scale_read and clip.limit >= _SMALLEST_LIMIT * clip.scale
            if clip.scale > 1 and not allowed_for:
                summary = f"gradients are clipped to 1/{clip.scale:g} of the limit from optimizer step {window.number}"
                detail = "clips gradients that the gradient scaler has not unscaled yet"
                yield Finding(clip_before_unscale.BUG, summary, detail, clip.location, window.number, window.stepped)
                return


def _applied_again(window: Window, previous: Window, spent: Mapping[str, Window]) -> tuple[str, ...]:
    """The parameters whose new gradient was added to the one that ``previous`` stepped on."""
    carried = window.backwards[0].carried if window.backwards else {}
    names = []
    for name in filter(carried.__contains__, window.stepped):
        sources, old = set(window.sources.get(name, ())), previous.step.gradients.get(name)
        applied = set(spent[name].sources.get(name, ())) if name in spent else set()
        if sources & applied and sources - applied and old and carried[name].norm > _KEPT_WHOLE * old.norm:
            names.append(name)
    return tuple(names)


@rule(RuleGroup.UPDATES)
def stale_gradients(evidence: Evidence) -> Iterator[Found]:
    spent: dict[str, Window] = {}  # the latest that stepped each parameter
    latest: dict[int, Window] = {}  # by optimizer
    # What has a gradient before any backward gets one in another way too, as from a zero-bubble schedule.
    set_by_hand = {name for first in evidence.traces[0].of(BackwardRan)[:1] for name in first.carried}
    for window in evidence.on_rank(0):
        previous = latest.get(window.step.optimizer)
        again = _applied_again(window, previous, spent) if previous and not previous.step.skipped else ()
        if previous and (names := tuple(name for name in again if name not in set_by_hand)):
            summary = f"optimizer step {window.number} applies the gradients of step {previous.number} again"
            detail = "steps on gradients that were not reset after the step before"
            yield Finding(gradients_not_zeroed.BUG, summary, detail, window.began.location, window.number, names)
            return
        latest[window.step.optimizer] = window
        spent |= dict.fromkeys(window.stepped, window)


@dataclass(frozen=True)
class _Leak:
    """The step also applies a ``foreign`` backward, on which another optimizer has stepped, to these parameters."""

    window: Window
    foreign: BackwardRan
    names: tuple[str, ...]

    @property
    def cosine(self) -> float:
        """Between that backward's gradient and the rest of the step's."""
        leaked, rest = [], []
        for name in self.names:
            parts = {each: each.own[name].load().astype(float) / each.scale for each in self.window.sources[name]}
            leaked.append(parts.pop(self.foreign))
            rest.append(sum(parts.values(), numpy.zeros_like(leaked[-1])))
        first, second = numpy.concatenate(leaked), numpy.concatenate(rest)
        sizes = float(numpy.linalg.norm(first) * numpy.linalg.norm(second))
        return float(first @ second) / sizes if sizes else 0.0


def _leaks(windows: Sequence[Window]) -> Iterator[_Leak]:
    takers: dict[BackwardRan | None, set[int]] = {}  # the optimizers that step on each backward before the next one
    for window in windows:
        if window.last in window.micro_batches:
            takers.setdefault(window.last, set()).add(window.step.optimizer)
    for window in windows:
        optimizer = window.step.optimizer
        if takers.get(window.last) != {optimizer}:  # a trunk with several heads has no loss of its own
            continue
        for backward in window.micro_batches:
            if backward in takers and optimizer not in takers[backward]:
                names = tuple(name for name in window.stepped if backward in window.sources.get(name, ()))
                if any(backward.own[name].norm for name in names):
                    yield _Leak(window, backward, names)
                    break


@rule(RuleGroup.UPDATES, superseded_by=(gradients_not_zeroed.BUG,))
def gradients_of_another_loss(evidence: Evidence) -> Iterator[Found]:
    """Two losses may be meant to add up, so only one that works against the optimizer's own is a finding."""
    by_optimizer: dict[int, list[_Leak]] = {}
    for leak in _leaks(evidence.on_rank(0)):
        by_optimizer.setdefault(leak.window.step.optimizer, []).append(leak)
    for leaks in by_optimizer.values():
        first, bug = leaks[0], gradients_leak_between_optimizers.BUG
        summary = f"optimizer step {first.window.number} also applies the gradient of another optimizer's loss"
        cosine = statistics.median(leak.cosine for leak in leaks)
        if len(leaks) >= _FEWEST_LEAKS and cosine < _OPPOSED:
            detail = f"leaves gradients in them that oppose those of their own loss (cosine {cosine:.2g})"
            yield Finding(bug, summary, detail, first.foreign.location, first.window.number, first.names)
        else:
            text = f"{summary}, from {first.foreign.location}. If that is not meant, reset it with zero_grad()"
            yield Gap(text, Doubt.SHARED_GRADIENTS)
