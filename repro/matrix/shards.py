"""Deals a suite's cells into shards, and joins their results again."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence

from ..core.cell import Cell
from ..core.errors import BadInput
from ..core.outcome import Outcome, Results, Shard

_MOST_NAMED = 20  # missing shards in one error: a few lines of a terminal


def shard(cells: Sequence[Cell], text: str) -> tuple[list[Cell], Shard]:
    """Part ``I/N``. Cells are dealt round, so each part gets its share of the slow ones."""
    parts = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise BadInput(f"--shard is {text!r}. Write I/N with I from 1 to N, such as 1/4.")
    index, count = int(parts[1]), int(parts[2])
    if count > len(cells):
        raise BadInput(f"--shard {text} would leave a shard with no cells: there are {len(cells)}. Use fewer shards.")
    digest = hashlib.sha256(" ".join(sorted(cell.id for cell in cells)).encode()).hexdigest()[:16]
    return list(cells[index - 1 :: count]), Shard(index, count, digest)


def require_complete(files: Mapping[str, Results]) -> None:
    for name, results in files.items():
        if not results.complete:
            done = f"{len(results.outcomes)} of {results.planned} cells"
            raise BadInput(f"{name} holds only {done}. Finish it with ddp-repro matrix --resume {name}.")


def merge(files: Mapping[str, Results]) -> Results:
    """The results of a whole suite, from those of all its shards, by file name."""
    require_complete(files)
    first_name, first = next(iter(files.items()))
    seen: dict[int, str] = {}
    for name, results in files.items():
        if results.shard is None or first.shard is None:
            raise BadInput(f"{name} is not a shard. Merge takes the files of ddp-repro matrix --shard I/N.")
        if (results.shard.count, results.shard.selection) != (first.shard.count, first.shard.selection):
            raise BadInput(
                f"{first_name} and {name} are shards of different runs. Use one suite, --only and N for all."
            )
        if results.expect is not first.expect:
            raise BadInput(
                f"{first_name} ran with --expect {first.expect}, and {name} with --expect {results.expect}. "
                "Use one for all shards."
            )
        if mixed := first.environment.differences(results.environment):
            raise BadInput(f"{first_name} and {name} ran on different stacks: {mixed}. Run all shards on one.")
        if results.shard.index in seen:
            raise BadInput(f"{seen[results.shard.index]} and {name} are both shard {results.shard.index}. Drop one.")
        seen[results.shard.index] = name
    assert first.shard
    missing = [f"{index}/{first.shard.count}" for index in range(1, first.shard.count + 1) if index not in seen]
    if missing:
        raise BadInput(
            f"shard {', '.join(missing[:_MOST_NAMED])} is missing. Run it, and merge all {first.shard.count} files."
        )
    hands, seconds = [], 0.0
    for index in sorted(seen):
        hands.append(files[seen[index]].outcomes)
        seconds += files[seen[index]].seconds
    outcomes = _gathered(hands)
    return dataclasses.replace(first, outcomes=outcomes, planned=len(outcomes), shard=None, seconds=seconds)


def _gathered(hands: Sequence[Sequence[Outcome]]) -> tuple[Outcome, ...]:
    """Back in the order in which they were dealt."""
    outcomes: list[Outcome] = []
    for one_round in itertools.zip_longest(*hands):
        outcomes += filter(None, one_round)
    return tuple(outcomes)
