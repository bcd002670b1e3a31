"""``ddp-repro check``."""

from __future__ import annotations

import argparse
import math
import signal
import sys

from ..check import injection, runs
from ..errors import CannotRun
from ..outcome import Verdict
from ..report import check_json, check_text
from .files import add_json_option, output_file, write_json, write_text

STEPS = 20
TIMEOUT = 600.0


def _steps(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- LAUNCH COMMAND ..."
    parser.add_argument("--steps", type=_steps, default=STEPS, metavar="N", help=f"optimizer steps to watch ({STEPS})")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=TIMEOUT,
        metavar="SECONDS",
        help=f"how long to wait for the next optimizer step ({TIMEOUT:g})",
    )
    add_json_option(parser)
    parser.add_argument("--html", type=output_file, metavar="FILE", help="write the result as a page")


def run(options: argparse.Namespace) -> int:
    injection.require_command(options.command, "ddp-repro check")
    for number in (signal.SIGTERM, signal.SIGHUP):  # leave through the blocks that end the job
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    result = runs.check(
        options.command, options.steps, options.timeout, lambda news: print(f"ddp-repro: {news}", file=sys.stderr)
    )
    document = check_json.document(result)
    write_json(options.json, document)
    print(check_text.render(result))
    if options.html:
        from ..report.html import page

        write_text(options.html, page(document))
    return {Verdict.MATCH: 0, Verdict.INCONCLUSIVE: CannotRun.exit_status}.get(result.judgement.verdict, 1)
