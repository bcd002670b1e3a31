"""``ddp-repro history``: run the known bugs across releases."""

from __future__ import annotations

import argparse
import functools

from ..core.errors import CannotRun
from ..matrix.bug_probe import BugProbe
from ..report import history as report
from ..versions.history import DEFAULT_RELEASES, HistoryRequest, history
from ..versions.trial import History, Result
from .files import add_json_option, write_json
from .searching import add_search_options, searching


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A release of torch takes gigabytes and about a minute. To resume after an interruption, run it again."
    )
    parser.add_argument("package", nargs="?", default="torch", metavar="PACKAGE", help="default: torch")
    parser.add_argument(
        "versions", nargs="*", metavar="VERSION", help=f"default: the last of each of {DEFAULT_RELEASES} newest minors"
    )
    parser.add_argument(
        "--bug", action="append", default=[], help="run only this bug; may be repeated (default: the package's bugs)"
    )
    add_search_options(parser)
    add_json_option(parser)


def run(options: argparse.Namespace) -> int:
    probe_for = functools.partial(BugProbe, timeout=options.timeout, backend=options.backend)
    asked = HistoryRequest(
        options.package, options.versions, options.bug, tuple(options.others), probe_for, tuple(options.keep)
    )
    with searching() as builder:
        found = history(asked, builder)
    try:
        print(report.text(found), flush=True)
    finally:  # a closed pipe must not cost the result of a long run
        write_json(options.json, report.fields(found))
    return _exit_status(found)


def _exit_status(found: History) -> int:
    results = set()
    for entry in found.entries:
        if entry.surprising:
            return 1
        results.add(entry.trial.result)
    unproved = Result.SKIPPED in results or Result.CHANGED in results or results == {Result.UNSUPPORTED}
    return CannotRun.exit_status if unproved else 0
