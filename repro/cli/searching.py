"""What ``bisect`` and ``history`` share on the command line."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator

from ..versions.environments import Builder
from .arguments import seconds
from .console import say


def add_search_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--with",
        dest="others",
        action="extend",
        nargs="+",
        default=[],
        metavar="REQUIREMENT",
        help="also install this beside every release, such as numpy or lightning==2.0.2",
    )
    parser.add_argument(
        "--timeout", type=seconds, default=600.0, metavar="SECONDS", help="the limit for each run (default: 600)"
    )


@contextlib.contextmanager
def searching() -> Iterator[Builder]:
    try:
        yield Builder(say)
    except KeyboardInterrupt:
        say("the results so far are kept: run the same command to resume")
        raise
