"""``ddp-repro fix``."""

from __future__ import annotations

import argparse
import os
import signal
import sys

from .. import catalogue, fixes
from ..check import injection
from ..core.errors import BadInput
from ..core.text import wrap


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s BUG ... -- LAUNCH COMMAND ..."
    parser.add_argument("bugs", nargs="+", metavar="BUG", help=f"one of {', '.join(fixes.available())}")


def run(options: argparse.Namespace) -> int:
    injection.require_command(options.command, f"ddp-repro fix {options.bugs[0]}")
    for name in options.bugs:
        if name not in fixes.available() and any(bug.id == name for bug in catalogue.bugs()):
            raise BadInput(f"{name} has no patch, because the script itself must change. {catalogue.find(name).advice}")
        fixes.source(name)
    names = catalogue.name_fixes(options.bugs)
    message = f"starting with the fix for {names}. Each rank confirms it; one that stays silent runs without."
    print(wrap(message, "ddp-repro: "), file=sys.stderr, flush=True)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    # The command takes this process's place, so signals, the terminal and the exit status are simply its own.
    os.execvpe(options.command[0], options.command, injection.environment(options.bugs))
