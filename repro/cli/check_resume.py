"""``ddp-repro check-resume``."""

from __future__ import annotations

import argparse
import re
import shlex

from ..check import injection
from ..check.acceptance import Acceptance
from ..check.resume.runs import check_resume
from ..check.sandbox.access import Access
from ..core.errors import BadInput
from . import check
from .arguments import count
from .streams import announce

_USAGE = "ddp-repro check-resume"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--then", metavar='"COMMAND"', help="the command that resumes, in quotes (by default the launch command again)"
    )
    parser.add_argument(
        "--checkpoint",
        type=count,
        metavar="N",
        help="resume from the job's Nth checkpoint (by default its first with an optimizer's state)",
    )
    check.configure(parser, steps_help="optimizer steps within which the job must save")


def _words(line: str) -> list[str]:
    """A line that needs a shell gets one, inside the sandbox. There ``$(ls -t out | head -1)`` sees the kept files."""
    try:
        words = shlex.split(line.replace("\\\n", ""))
    except ValueError as error:
        raise BadInput(f"--then: {str(error).lower()} in {line!r}. Write it as you would in a shell.") from None
    if not words:
        raise BadInput("--then is empty. Give the command that resumes, or leave --then out to run the same again.")
    if re.search(r"[$`*?;&|<>~#(\n]|^\s*\w+=", line):
        return ["bash", "-c", line]
    try:
        injection.require_command(words, _USAGE)
    except BadInput as error:
        raise BadInput(f"--then: {error}") from None
    return words


def run(options: argparse.Namespace) -> int:
    injection.require_command(options.command, _USAGE)
    then = options.command if options.then is None else _words(options.then)
    acceptance = Acceptance.of(options.allow, options.strict)
    access = Access.of(options.network, options.unshielded)
    if access.real_files and (options.checkpoint or 1) > 1:
        raise BadInput("--unshielded ends the job before its second checkpoint, so --checkpoint cannot choose one.")
    result = check_resume(options.command, then, options.checkpoint, options.steps, options.timeout, access, announce)
    return check.report(result, acceptance, options)
