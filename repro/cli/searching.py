"""What ``bisect`` and ``history`` share on the command line."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator

from packaging.utils import InvalidName, canonicalize_name

from ..versions.environments import Builder
from .arguments import add_backend_option, seconds
from .streams import say


def _package(text: str) -> str:
    try:
        return canonicalize_name(text, validate=True)
    except InvalidName:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a package name. Give the name alone, such as torch"
        ) from None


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
        "--keep",
        action="extend",
        nargs="+",
        default=[],
        type=_package,
        metavar="PACKAGE",
        help="use your own installed copy of this, such as torch, and download none",
    )
    parser.add_argument(
        "--timeout", type=seconds, default=600.0, metavar="SECONDS", help="the limit for each run (default: 600)"
    )
    add_backend_option(parser)


@contextlib.contextmanager
def searching() -> Iterator[Builder]:
    try:
        yield Builder(say)
    except KeyboardInterrupt:
        say("the results so far are kept: run the same command to resume")
        raise
