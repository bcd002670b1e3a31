"""``ddp-repro history``: run the known bugs across releases."""

from __future__ import annotations

import argparse

from ..errors import CannotRun
from ..report import history as report
from ..versions.history import DEFAULT_RELEASES, Survey, history
from ..versions.trial import Result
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
    survey = Survey(options.package, options.versions, options.bug, tuple(options.others), options.timeout)
    with searching() as builder:
        found = history(survey, builder)
    try:
        print(report.text(found), flush=True)
    finally:  # a closed pipe must not cost the result of a long run
        write_json(options.json, report.fields(found))
    if any(sighting.surprising for sighting in found.sightings):
        return 1
    results = {sighting.trial.result for sighting in found.sightings}
    return CannotRun.exit_status if results & {Result.SKIPPED, Result.CHANGED} or results == {Result.UNSUPPORTED} else 0
