"""``ddp-repro explain``."""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path

from .. import explain
from ..core.errors import BadInput
from ..report import explain_text
from .files import add_json_option, write_json


def _log(text: str) -> Path | None:
    return None if text == "-" else Path(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", nargs="?", type=_log, metavar="LOG", help="a log file; without it, standard input")
    add_json_option(parser)


def run(options: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        if options.log is None:
            if sys.stdin is None:
                raise BadInput("standard input is closed. Name a log file.")
            if sys.stdin.isatty():
                print("ddp-repro: paste the error, then press Ctrl-D", file=sys.stderr)
            stream = sys.stdin.buffer
        else:
            try:
                stream = stack.enter_context(open(options.log, "rb"))
            except OSError as error:
                problem = f"cannot read {str(options.log)[:200]!r}: {error.strerror}"
                raise BadInput(f"{problem}. Name a log file, or pipe the error in.") from None
        found = explain.from_stream(stream)
    try:
        write_json(options.json, explain_text.document(found))
    finally:  # a log that was piped in cannot be read again
        print(explain_text.render(found))
    return 0 if found.bugs else 1
