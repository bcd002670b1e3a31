"""``ddp-repro bugs``: the catalogue."""

from __future__ import annotations

import argparse

from .. import catalogue, diffs, fixes
from ..core.errors import BadInput
from ..report import bugs as report
from ..report.standalone_fix import standalone
from .files import add_json_option, write_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bug", nargs="?", metavar="BUG", help="show this bug in full")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--diff", action="store_true", help="print a change to upstream's source, for patch -p1")
    form.add_argument("--patch", action="store_true", help="print the bug's fix as one file, ready to copy")
    add_json_option(parser)


def run(options: argparse.Namespace) -> int:
    bug = None if options.bug is None else catalogue.find(options.bug)
    if options.diff:
        output = _diff(bug)
    elif not options.patch:
        output = (report.details(bug) if bug else report.listing(catalogue.bugs())) + "\n"
    elif bug and bug.fix:
        output = standalone(bug)
    else:
        problem = f"{bug.id} has no patch, only advice: ddp-repro bugs {bug.id}" if bug else "--patch needs a BUG"
        raise BadInput(f"{problem}. These have a patch: {', '.join(fixes.available())}.")
    write_json(options.json, {"kind": "bugs", "bugs": list(map(report.fields, [bug] if bug else catalogue.bugs()))})
    print(output, end="", flush=True)
    return 0


def _diff(bug: catalogue.Bug | None) -> str:
    if bug is None:
        raise BadInput(f"--diff needs a BUG. These have a diff: {', '.join(diffs.available())}.")
    return diffs.diff_for(bug)
