"""``ddp-repro run``: reproduce a known bug."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path

from .. import catalogue
from ..catalogue import Bug
from ..core.errors import BadInput, CannotRun, ReproError
from ..matrix.reproduce import reproduce, script_of
from ..report import run as report
from . import libraries
from .arguments import add_backend_option
from .console import show
from .files import add_json_option, write_json
from .streams import say


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bug", metavar="BUG", help="an id from ddp-repro bugs")
    add("--fix", action="store_true", help="apply the bug's fix, and prove the result against one device")
    add("--original", action="store_true", help="run on the report's own stack, which is built once and cached")
    add_backend_option(parser)
    add_json_option(parser)


@contextlib.contextmanager
def _original_stack(bug: Bug) -> Iterator[Path]:
    wanted = bug.original
    if not wanted:
        raise BadInput(f"{bug.id} comes from no single report, so it has no original stack. Run it without --original.")
    libraries.require(libraries.ENVIRONMENTS)
    from ..versions.environments import stack

    with contextlib.ExitStack() as held:
        try:
            python = held.enter_context(
                stack(wanted.requirements, python=wanted.python, as_of=wanted.as_of, progress=say)
            )
        except ReproError as error:  # a release that the index lacks is no mistake of the user's here
            raise CannotRun(f"cannot build the original stack of {bug.id}: {error}") from error
        yield python


def run(options: argparse.Namespace) -> int:
    bug = catalogue.find(options.bug)
    script_of(bug)  # refuse now, and not after building a stack
    if not options.original:
        libraries.require(["torch"])
    with _original_stack(bug) if options.original else contextlib.nullcontext() as python:
        found = reproduce(
            bug,
            fix=options.fix,
            python=python,
            backend=options.backend,
            progress=lambda variant: say(f"running {variant.name}"),
        )
    try:
        write_json(options.json, report.fields(bug, found, options.fix, options.original))
    finally:
        show(report.text(bug, found, options.fix, options.original))
    return 0 if found.as_expected else 1
