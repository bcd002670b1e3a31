"""``ddp-repro bisect``: find the release that changed a behaviour."""

from __future__ import annotations

import argparse
import re

from .. import catalogue
from ..errors import BadInput
from ..report import bisect as report
from ..versions.bisection import Question, bisect
from ..versions.bug_probe import BugProbe
from ..versions.probes import CommandProbe
from .files import add_json_option, write_json
from .searching import add_search_options, searching


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.MULTILINE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PACKAGE --good VERSION --bad VERSION [options] (--bug BUG | -- COMMAND ...)"
    parser.epilog = (
        "COMMAND runs with each release's environment first on PATH. Exit status 0 is good, 125 skips the release, "
        "and any other is bad. To resume an interrupted search, run it again."
    )
    parser.add_argument("package", metavar="PACKAGE", help="any package in your index")
    parser.add_argument("--good", required=True, metavar="VERSION", help="a release without the failure, old or new")
    parser.add_argument("--bad", required=True, metavar="VERSION", help="a release with the failure")
    parser.add_argument("--bug", help="test for this known bug, instead of running a command")
    parser.add_argument("--match", type=_pattern, metavar="REGEX", help="count only a failure with this in its output")
    parser.add_argument(
        "--confirm", type=int, default=3, metavar="N", help="further runs of each boundary release (default: 3)"
    )
    add_search_options(parser)
    add_json_option(parser)


def _question(options: argparse.Namespace) -> Question:
    if bool(options.bug) == bool(options.command):
        raise BadInput("give one test: either --bug BUG, or a command after --, as in: -- python train.py")
    if options.bug and options.match:
        raise BadInput("--match goes with a command. A known bug has its own signature, so leave --match out.")
    if options.confirm < 1:
        raise BadInput(f"--confirm is {options.confirm}. Give 1 or more: an unconfirmed boundary may be chance.")
    ends, others = (options.package, options.good, options.bad), tuple(options.others)
    if options.command:
        return Question(*ends, CommandProbe(options.command, options.match, options.timeout), options.confirm, others)
    probe = BugProbe(catalogue.find(options.bug), options.timeout)
    return Question(*ends, probe, options.confirm, others, probe.companions(options.package, others))


def run(options: argparse.Namespace) -> int:
    question = _question(options)
    with searching() as builder:
        answer = bisect(question, builder)
    try:
        print(report.text(answer), flush=True)
    finally:  # a closed pipe must not cost the result of a long search
        write_json(options.json, report.fields(answer))
    return 0 if answer.conclusion.answered else 1
