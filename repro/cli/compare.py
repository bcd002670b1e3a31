"""``ddp-repro compare``."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ..matrix.changes import Pair, compare, state
from ..report.terminal import comparison_report
from .console import show
from .files import add_json_option, write_json
from .results import read_results


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD.json", help="results on the stack that you have")
    parser.add_argument("new", type=Path, metavar="NEW.json", help="results on the stack that you want")
    add_json_option(parser)


def _listed(pairs: Sequence[Pair]) -> list[dict[str, str]]:
    return [{"id": was.cell.id, "old": state(was), "new": state(now)} for was, now in pairs]


def run(options: argparse.Namespace) -> int:
    old, new = read_results(options.old), read_results(options.new)
    changes = compare((str(options.old), old), (str(options.new), new))
    fields = {
        "newly_broken": _listed(changes.newly_broken),
        "newly_fixed": _listed(changes.newly_fixed),
        "changed": _listed(changes.changed),
        "drifted": [{"id": cell.id, **dataclasses.asdict(drift)} for cell, drift in changes.drifted.items()],
        "not_compared": [{"id": cell.id, "reason": reason} for cell, reason in changes.not_compared.items()],
        "unchanged": changes.unchanged,
        "only_old": changes.only_old,
        "only_new": changes.only_new,
    }
    stacks = {"old": dataclasses.asdict(old.environment), "new": dataclasses.asdict(new.environment)}
    write_json(options.json, {"kind": "compare", **stacks, **fields})
    show(comparison_report(old, new, changes))
    return 1 if changes.newly_broken or changes.drifted else 0
