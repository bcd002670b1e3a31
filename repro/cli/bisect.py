"""``ddp-repro bisect``: find the release or commit that changed a behaviour."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from .. import catalogue
from ..check.bisecting import CheckProbe
from ..check.sandbox.access import Access
from ..core.errors import BadInput
from ..matrix.bug_probe import BugProbe
from ..matrix.cell_probe import CellProbe
from ..matrix.choices import one_cell
from ..report import bisect as report
from ..versions.bisection import bisect
from ..versions.commits import bisect_commits
from ..versions.probes import CommandProbe, Probe
from ..versions.search import Question
from .arguments import add_only_option
from .check import STEPS, add_sandbox_options
from .files import add_json_option, write_json
from .searching import add_search_options, searching


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.MULTILINE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s PACKAGE --good G --bad B [options]\n"
        "         (--bug BUG | --only AXIS=VALUE ... | [--check | --match REGEX] -- COMMAND ...)"
    )
    parser.epilog = (
        "COMMAND runs with each release's environment first on PATH. Exit status 0 is good, 125 skips the release, "
        "and any other is bad. To resume an interrupted search, run it again."
    )
    parser.add_argument("package", metavar="PACKAGE", help="any package in your index, or the one in --repo")
    parser.add_argument(
        "--good", required=True, metavar="G", help="a release or commit without the failure, old or new"
    )
    parser.add_argument("--bad", required=True, metavar="B", help="a release or commit with the failure")
    parser.add_argument(
        "--repo", type=Path, metavar="PATH", help="search this checkout's commits; it is left untouched"
    )
    parser.add_argument("--build", metavar="COMMAND", help="with --repo, a shell command that builds each commit")
    parser.add_argument("--bug", help="test for this known bug")
    add_only_option(parser, "test this cell of the matrix; other axes take their defaults")
    parser.add_argument("--check", action="store_true", help="judge the launch command as ddp-repro check does")
    add_sandbox_options(parser)
    parser.add_argument("--match", type=_pattern, metavar="REGEX", help="count only a failure with this in its output")
    parser.add_argument(
        "--confirm", type=int, default=3, metavar="N", help="further runs of each boundary release (default: 3)"
    )
    add_search_options(parser)
    add_json_option(parser)


def _probe(options: argparse.Namespace) -> Probe:
    if [bool(options.bug), bool(options.only), bool(options.command)].count(True) != 1:
        raise BadInput(
            "give one test: either --bug BUG, or --only AXIS=VALUE, or a command after --, as in: -- python train.py"
        )
    if options.match and not options.command:
        raise BadInput("--match goes with a command. A known bug or a cell has its own verdict, so leave --match out.")
    if options.check and (options.match or not options.command):
        raise BadInput("--check goes with a launch command, and without --match: --check -- torchrun train.py")
    if (options.network or options.unshielded) and not options.check:
        raise BadInput(
            "--network and --unshielded go with --check. No other test runs in a sandbox, so leave them out."
        )
    if options.bug:
        return BugProbe(catalogue.find(options.bug), options.timeout, options.backend)
    if options.only:
        return CellProbe(one_cell(options.only), options.timeout, options.backend)
    if options.check:
        access = Access.of(options.network, options.unshielded)
        return CheckProbe(options.command, STEPS, options.timeout, options.backend, access)
    return CommandProbe(options.command, options.match, options.timeout, options.backend)


def _question(options: argparse.Namespace) -> Question:
    probe = _probe(options)
    if options.confirm < 1:
        raise BadInput(f"--confirm is {options.confirm}. Give 1 or more: an unconfirmed boundary may be chance.")
    if options.build and not options.repo:
        raise BadInput("--build goes with --repo PATH. A release is installed as it was published.")
    others, keep = tuple(options.others), tuple(options.keep)
    companions = probe.companions(options.package, (*others, *keep))
    return Question(options.package, options.good, options.bad, probe, options.confirm, others, companions, keep)


def run(options: argparse.Namespace) -> int:
    question = _question(options)
    with searching() as builder:
        if options.repo:
            answer = bisect_commits(question, options.repo, options.build, builder)
        else:
            answer = bisect(question, builder)
    try:
        print(report.text(answer), flush=True)
    finally:  # a closed pipe must not cost the result of a long search
        write_json(options.json, report.fields(answer))
    return 0 if answer.conclusion.answered else 1
