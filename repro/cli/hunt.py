"""``ddp-repro hunt``."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

from ..core.errors import BadInput, CannotRun
from ..launch.launcher import Launcher
from ..launch.preflight import preflight
from ..matrix import support
from ..matrix.choices import Choices, parse_filters
from ..matrix.hunt.draws import PLAINEST, simplest_first
from ..matrix.hunt.hunter import Hunter
from ..matrix.hunt.state import HuntState
from ..matrix.prover import Prover
from ..report import hunt as report
from . import ranks
from .arguments import minutes
from .console import show, throttled
from .files import is_stream, write_json, write_json_and_page
from .results import add_output_options, read_as
from .saving import saved_as_it_goes
from .streams import say

MINUTES = 10.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--minutes", type=minutes, metavar="N", help=f"how long to hunt, in all ({MINUTES:g})")
    parser.add_argument("--seed", type=int, metavar="N", help="one seed always draws the same cells (0)")
    ranks.add_rank_options(parser)
    add_output_options(parser)


def _frameworks(only: Choices) -> list[str]:
    packages: set[str] = set()
    # torchdata only if it is asked for: it would rule out an old torch.
    for name in ("framework", "workload", *only.keys() & {"loader"}):
        for value in simplest_first(name, only):
            packages.update(support.packages(PLAINEST.changed({name: value})))
    return sorted(packages)


def _start(options: argparse.Namespace, earlier: HuntState | None, launcher: Launcher) -> HuntState:
    arguments = tuple(ranks.rank_arguments(options))
    if not earlier:
        return HuntState(launcher.environment, options.seed or 0, options.minutes or MINUTES, arguments)
    ranks.require_one_stack(earlier.environment, launcher.environment, options.resume)
    if options.seed not in (None, earlier.seed) or report.only_of(earlier) != options.only:
        raise BadInput(f"{options.resume} is of another --seed or --only. Leave them out, or start without --resume.")
    return dataclasses.replace(earlier, minutes=options.minutes or earlier.minutes, arguments=arguments)


def _hunt(launcher: Launcher, start: HuntState, only: Choices, options: argparse.Namespace) -> HuntState:
    tell = throttled()

    def save() -> None:
        if options.json and not is_stream(options.json):
            write_json(options.json, report.document(hunter.state))

    def changed() -> None:
        save_soon()
        tell(report.progress(hunter.state))

    hunter = Hunter(Prover(launcher, [Path()], options.timeout), start, only, changed)
    try:
        with saved_as_it_goes(save) as save_soon:
            hunter.hunt(options.jobs or max(1, launcher.slots // PLAINEST.world_size))
    except BaseException:
        if hunter.state.tried:
            path = options.json or ranks.rescue_file()
            write_json(path, report.document(hunter.state))
            say(f"Kept what {hunter.state.tried} cells showed. Continue with: ddp-repro hunt --resume {path}")
        raise
    return hunter.state


def run(options: argparse.Namespace) -> int:
    earlier = read_as(options.resume, report.from_document, "hunt") if options.resume else None
    if earlier:
        ranks.recall(options, configure, earlier.arguments)
    only = parse_filters(options.only)
    with ranks.launcher_for(options, _frameworks(only)) as launcher:
        if launcher is None:
            return 0
        start = _start(options, earlier, launcher)
        preflight(launcher, max(simplest_first("world_size", only)))
        state = _hunt(launcher, start, only, options)
        if not state.tried:
            plainest = PLAINEST.changed({name: simplest_first(name, only)[0] for name in only})
            lacking = support.missing_package(plainest, state.environment)
            reason = Prover(launcher, [Path()]).predict(plainest).reason
            raise (CannotRun if lacking else BadInput)(f"no cell of this hunt can run: {reason}. Widen --only.")
    try:
        write_json_and_page(report.document(state), options.json, options.html)
    finally:
        show(report.text(state))
    return 1 if state.unexplained else 0
