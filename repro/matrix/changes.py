"""How the results of two runs differ, as after an upgrade."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..core.cell import Cell
from ..core.errors import BadInput
from ..core.outcome import Expectation, Outcome, Results, Verdict
from ..core.projection import Agreement, Drift, NotCompared, compare_projections
from .shards import require_complete

Pair = tuple[Outcome, Outcome]


@dataclass(frozen=True)
class Changes:
    """How the cells that two runs share differ, as pairs of old and new.

    The gradients of each shared cell have ``drifted``, were ``not_compared`` for a reason, or ``agree``.
    """

    newly_broken: tuple[Pair, ...]
    newly_fixed: tuple[Pair, ...]
    changed: tuple[Pair, ...]
    unchanged: int
    only_old: int
    only_new: int
    drifted: Mapping[Cell, Drift]
    not_compared: Mapping[Cell, str]
    agree: Mapping[Cell, Agreement]


def state(outcome: Outcome) -> str:
    bug = f" ({outcome.bug})" if outcome.bug else ""
    fixed = f", {outcome.final.verdict} with fixes" if outcome.fixed else ""
    return f"{outcome.attempt.verdict}{bug}{fixed}"


def _health(outcome: Outcome) -> tuple[bool, bool, bool]:
    """Three things that an upgrade must not lose. A failure that turns silent is worse than the crash was."""
    verdict = outcome.attempt.verdict
    return verdict is Verdict.MATCH, outcome.final.verdict is Verdict.MATCH, verdict is not Verdict.MISMATCH


def _got_worse(was: Outcome, now: Outcome) -> bool:
    return any(had and not has for had, has in zip(_health(was), _health(now)))


def _by_cell(results: Results, with_fixes: bool) -> dict[Cell, Outcome]:
    return {outcome.cell: outcome if with_fixes else replace(outcome, fixed=None) for outcome in results.outcomes}


def _compare_numbers(was: Outcome, now: Outcome, names: tuple[str, str]) -> Drift | NotCompared | Agreement:
    """With or without fixes, a cell's gradients are those of one device, so it does not matter which run gave them."""
    projections = []
    for outcome, name in zip((was, now), names):
        if projection := outcome.final.projection or outcome.attempt.projection:
            projections.append(projection)
        elif outcome.final.verdict in (Verdict.MATCH, Verdict.MISMATCH):
            cause = "an earlier ddp-repro wrote it, or the batches hold an object that cannot be read"
            return NotCompared(f"{name} has no projections of gradients: {cause}")
        else:
            return NotCompared(f"the verdict in {name} is {outcome.final.verdict}, which leaves no gradients")
    return compare_projections(*projections)


def compare(old: tuple[str, Results], new: tuple[str, Results]) -> Changes:
    require_complete(dict([old, new]))
    with_fixes = Expectation.MATCH not in (old[1].expect, new[1].expect)  # a fix that was not tried has not broken
    before, after = _by_cell(old[1], with_fixes), _by_cell(new[1], with_fixes)
    pairs = [(outcome, after[cell]) for cell, outcome in before.items() if cell in after]
    if not pairs:
        raise BadInput(f"{old[0]} and {new[0]} have no cell in common. Run the same suite on both stacks.")
    broken, fixed, changed, unchanged = [], [], [], 0
    whole = _by_cell(old[1], with_fixes=True), _by_cell(new[1], with_fixes=True)
    drifted, not_compared, agree = {}, {}, {}
    for was, now in pairs:
        numbers = _compare_numbers(whole[0][was.cell], whole[1][was.cell], (old[0], new[0]))
        if isinstance(numbers, Drift):
            drifted[was.cell] = numbers
        elif isinstance(numbers, NotCompared):
            not_compared[was.cell] = numbers.reason
        else:
            agree[was.cell] = numbers
        if _got_worse(was, now):
            broken.append((was, now))
        elif was.attempt.verdict is not Verdict.UNSUPPORTED and _health(now)[:2] > _health(was)[:2]:
            fixed.append((was, now))
        elif state(was) != state(now):
            changed.append((was, now))
        elif was.cell not in drifted:
            unchanged += 1
    return Changes(
        newly_broken=tuple(broken),
        newly_fixed=tuple(fixed),
        changed=tuple(changed),
        unchanged=unchanged,
        only_old=len(before) - len(pairs),
        only_new=len(after) - len(pairs),
        drifted=drifted,
        not_compared=not_compared,
        agree=agree,
    )
