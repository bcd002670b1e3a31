"""Dropout and BatchNorm that an evaluation has left switched off. Layers that never train are so on purpose."""

from __future__ import annotations

from collections.abc import Iterator

from ...catalogue.entries.training_loop import trains_in_eval_mode
from ...core.text import some
from ..evidence import Evidence
from ..finding import Finding
from ..rule import Found, RuleGroup, rule

_DETAIL = "switches to eval mode, and nothing switches back before the next loss"


@rule(RuleGroup.UPDATES)
def modes_differ(evidence: Evidence) -> Iterator[Found]:
    for windows in evidence.steps:
        for backwards in zip(*(window.backwards for window in windows)):
            on = {name for backward in backwards for name in backward.feed.modes.on}
            for rank, backward in zip(evidence.job.ranks, backwards):
                modes, step = backward.feed.modes, windows[0].number
                off = [name for name in modes.off if name in on]
                if off:
                    summary = f"rank {rank.number} trains {some(off)} in eval mode from optimizer step {step}"
                    detail = _DETAIL if modes.switched_off else "runs them in another mode than other ranks do"
                    line = modes.switched_off or backward.feed.location
                    yield Finding(trains_in_eval_mode.BUG, summary, detail, line, step)
                    return


@rule(RuleGroup.UPDATES)
def left_in_eval_mode(evidence: Evidence) -> Iterator[Found]:
    """One process would share the fault. A GAN's critic may be off by design, but then for another loss."""
    trained: set[tuple[str, frozenset[str]]] = set()  # each layer, with the parameters that its loss reached
    for window in evidence.on_rank(0):
        for backward in window.backwards:
            modes = backward.feed.modes
            reached = frozenset(backward.own) if modes.on or modes.off else frozenset()
            off = [name for name in modes.evaluated if (name, reached) in trained]
            if off:
                summary = f"the ranks train {some(off)} in eval mode from optimizer step {window.number}"
                yield Finding(trains_in_eval_mode.BUG, summary, _DETAIL, modes.switched_off, window.number)
                return
            trained.update((name, reached) for name in modes.on)
