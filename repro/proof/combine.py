"""Joins and compares the results of separate runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import BadInput
from ..outcome import Outcome, Results, Verdict


def _require_complete(files: Mapping[str, Results]) -> None:
    for name, results in files.items():
        if not results.complete:
            done = f"{len(results.outcomes)} of {results.planned} cells"
            raise BadInput(f"{name} holds only {done}. Finish it with ddp-repro matrix --resume {name}.")


def merge(files: Mapping[str, Results]) -> Results:
    """The results of a whole suite, from those of all its shards, by file name."""
    _require_complete(files)
    first_name, first = next(iter(files.items()))
    seen: dict[int, str] = {}
    for name, results in files.items():
        if results.shard is None or first.shard is None:
            raise BadInput(f"{name} is not a shard. Merge takes the files of ddp-repro matrix --shard I/N.")
        if (results.shard.count, results.shard.selection) != (first.shard.count, first.shard.selection):
            raise BadInput(
                f"{first_name} and {name} are shards of different runs. Use one suite, --only and N for all."
            )
        if mixed := first.environment.differences(results.environment):
            raise BadInput(f"{first_name} and {name} ran on different stacks: {mixed}. Run all shards on one.")
        if results.shard.index in seen:
            raise BadInput(f"{seen[results.shard.index]} and {name} are both shard {results.shard.index}. Drop one.")
        seen[results.shard.index] = name
    assert first.shard
    missing = [f"{index}/{first.shard.count}" for index in range(1, first.shard.count + 1) if index not in seen]
    if missing:
        raise BadInput(f"shard {', '.join(missing[:20])} is missing. Run it, and merge all {first.shard.count} files.")
    dealt = {(n, index): outcome for index, name in seen.items() for n, outcome in enumerate(files[name].outcomes)}
    outcomes = tuple(dealt[place] for place in sorted(dealt))
    seconds = sum(results.seconds for results in files.values())
    return dataclasses.replace(first, outcomes=outcomes, planned=len(outcomes), shard=None, seconds=seconds)


Pair = tuple[Outcome, Outcome]


@dataclass(frozen=True)
class Changes:
    """How the cells that two runs share differ, as pairs of old and new."""

    newly_broken: tuple[Pair, ...]
    newly_fixed: tuple[Pair, ...]
    changed: tuple[Pair, ...]
    unchanged: int
    only_old: int
    only_new: int


def state(outcome: Outcome) -> str:
    bug = f" ({outcome.bug})" if outcome.bug else ""
    fixed = f", {outcome.final.verdict} with fixes" if outcome.fixed else ""
    return f"{outcome.attempt.verdict}{bug}{fixed}"


def _health(outcome: Outcome) -> tuple[bool, bool, bool]:
    """Three things that an upgrade must not lose. A failure that turns silent is worse than the crash was."""
    verdict = outcome.attempt.verdict
    return verdict is Verdict.MATCH, outcome.final.verdict is Verdict.MATCH, verdict is not Verdict.MISMATCH


def compare(old: tuple[str, Results], new: tuple[str, Results]) -> Changes:
    _require_complete(dict([old, new]))
    before, after = ({outcome.cell: outcome for outcome in results.outcomes} for _, results in (old, new))
    pairs = [(outcome, after[cell]) for cell, outcome in before.items() if cell in after]
    if not pairs:
        raise BadInput(f"{old[0]} and {new[0]} have no cell in common. Run the same suite on both stacks.")
    broken, fixed, changed = [], [], []
    for was, now in pairs:
        if any(had and not has for had, has in zip(_health(was), _health(now))):
            broken.append((was, now))
        elif was.attempt.verdict is not Verdict.UNSUPPORTED and _health(now)[:2] > _health(was)[:2]:
            fixed.append((was, now))
        elif state(was) != state(now):
            changed.append((was, now))
    unchanged = len(pairs) - len(broken) - len(fixed) - len(changed)
    return Changes(
        tuple(broken), tuple(fixed), tuple(changed), unchanged, len(before) - len(pairs), len(after) - len(pairs)
    )
