"""What ``bisect`` and ``history`` share on the command line."""

from __future__ import annotations

import argparse
import contextlib
import math
import sys
from collections.abc import Iterator

from ..report.text import printable
from ..versions.environments import Builder
from ..versions.process import stopped_like_ctrl_c


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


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
        "--timeout", type=_seconds, default=600.0, metavar="SECONDS", help="the limit for each run (default: 600)"
    )


def show_progress(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def searching() -> Iterator[Builder]:
    try:
        with stopped_like_ctrl_c():
            yield Builder(show_progress)
    except KeyboardInterrupt:
        show_progress("the results so far are kept: run the same command to resume")
        raise
