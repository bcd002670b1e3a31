"""``ddp-repro check``."""

from __future__ import annotations

import argparse

from ..check import injection, runs
from ..check.acceptance import Acceptance
from ..check.finding import Check
from ..check.sandbox.access import Access
from ..report import check_json, check_text
from .arguments import count, seconds
from .files import add_json_option, output_file, write_json_and_page
from .streams import announce

STEPS = 20
TIMEOUT = 600.0


def add_sandbox_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--network",
        action="append",
        default=[],
        metavar="HOST",
        help="let the job reach, and write to, this host, HOST:PORT or Unix socket; or all (repeatable)",
    )
    parser.add_argument("--unshielded", action="store_true", help="run the job on your real files and network")


def configure(parser: argparse.ArgumentParser, steps_help: str = "optimizer steps to watch") -> None:
    parser.usage = "%(prog)s [options] -- LAUNCH COMMAND ..."
    parser.add_argument("--steps", type=count, default=STEPS, metavar="N", help=f"{steps_help} ({STEPS})")
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=TIMEOUT,
        metavar="SECONDS",
        help=f"how long to wait for the next optimizer step ({TIMEOUT:g})",
    )
    parser.add_argument("--strict", action="store_true", help="exit with status 1 on a warning too")
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="BUG",
        help="accept this finding, warning or gap: it is shown, and leaves the exit status alone (repeatable)",
    )
    add_sandbox_options(parser)
    add_json_option(parser)
    parser.add_argument("--html", type=output_file, metavar="FILE", help="write the result as a page")


def run(options: argparse.Namespace) -> int:
    injection.require_command(options.command, "ddp-repro check")
    acceptance = Acceptance.of(options.allow, options.strict)
    access = Access.of(options.network, options.unshielded)
    result = runs.check(options.command, options.steps, options.timeout, access, announce)
    return report(result, acceptance, options)


def report(result: Check, acceptance: Acceptance, options: argparse.Namespace) -> int:
    document = check_json.document(result, acceptance)
    try:
        write_json_and_page(document, options.json, options.html)
    finally:  # a full disk must not cost the verdict
        print(check_text.render(result, acceptance))
    return acceptance.exit_status(result.judgement)
