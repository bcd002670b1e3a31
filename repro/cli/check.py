"""``ddp-repro check``."""

from __future__ import annotations

import argparse
import sys

from ..check import injection, runs
from ..errors import CannotRun
from ..outcome import Verdict
from ..report import check_json, check_text
from .arguments import count, seconds
from .files import add_json_option, output_file, write_json, write_text

STEPS = 20
TIMEOUT = 600.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- LAUNCH COMMAND ..."
    parser.add_argument("--steps", type=count, default=STEPS, metavar="N", help=f"optimizer steps to watch ({STEPS})")
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=TIMEOUT,
        metavar="SECONDS",
        help=f"how long to wait for the next optimizer step ({TIMEOUT:g})",
    )
    add_json_option(parser)
    parser.add_argument("--html", type=output_file, metavar="FILE", help="write the result as a page")


def run(options: argparse.Namespace) -> int:
    injection.require_command(options.command, "ddp-repro check")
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
