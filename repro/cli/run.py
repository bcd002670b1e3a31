"""``ddp-repro run``: reproduce a known bug."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path

from .. import catalogue, reproductions
from ..catalogue import Bug
from ..errors import BadInput, CannotRun, ReproError
from ..launch.devices import BACKENDS
from ..report import run as report
from ..reproduce import reproduce
from ..versions.environments import stack
from .console import say, show
from .files import add_json_option, write_json


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bug", metavar="BUG", help="an id from ddp-repro bugs")
    add("--fix", action="store_true", help="apply the bug's fix, and prove the result against one device")
    add("--original", action="store_true", help="run on the report's own stack, which is built once and cached")
    add("--backend", choices=BACKENDS, default="auto", help="auto is nccl with GPUs, and gloo without")
    add_json_option(parser)


@contextlib.contextmanager
def _original_stack(bug: Bug) -> Iterator[Path]:
    wanted = bug.original
    if not wanted:
        raise BadInput(f"{bug.id} comes from no single report, so it has no original stack. Run it without --original.")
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
    reproductions.script(bug.id)  # refuse now, and not after building a stack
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
