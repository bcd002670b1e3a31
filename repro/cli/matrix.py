"""``ddp-repro matrix``."""

from __future__ import annotations

import argparse
import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from ..core.cell import Cell
from ..core.errors import BadInput, CannotRun, Untestable
from ..core.outcome import Expectation, Outcome, Results
from ..launch.launcher import Launcher
from ..launch.preflight import preflight
from ..matrix import shards, suites, support
from ..matrix.gate import Gate
from ..matrix.prover import Prover
from ..matrix.runner import run_cells
from ..report.terminal import matrix_report
from . import ranks
from .console import progress, show
from .files import is_stream
from .results import add_output_options, exit_status, read_results, write_results
from .saving import saved_as_it_goes
from .streams import say


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--matrix", type=Path, metavar="FILE", help="a matrix.yaml of your own")
    add(
        "--suite",
        metavar="NAME",
        help="core (the default), workloads, frameworks, join, sharded, compiled, options, pipelines, resume, or yours",
    )
    add(
        "--expect",
        choices=list(map(str, Expectation)),
        help="match: apply no fixes, exit 0 only if every cell that can run matches, and 125 if the stack cannot run "
        "(default: catalogue)",
    )
    ranks.add_rank_options(parser)
    add("--shard", metavar="I/N", help="run part I of N; join the parts with ddp-repro merge")
    add_output_options(parser)


def _arguments(options: argparse.Namespace, suite: str) -> tuple[str, ...]:
    """The flags that choose the cells and the stack, with ``--only`` last."""
    words = []
    if options.matrix:
        words += ["--matrix", str(options.matrix)]
    if options.matrix or suite != suites.DEFAULT_SUITE:
        words += ["--suite", suite]
    if options.expect is Expectation.MATCH:
        words += ["--expect", str(options.expect)]
    return (*words, *ranks.rank_arguments(options))


def _resumed(earlier: Results, start: Results, cells: Sequence[Cell], name: Path) -> Results:
    if earlier.expect is not start.expect:
        raise BadInput(f"{name} ran with --expect {earlier.expect}. Resume with that, or start again without --resume.")
    ranks.require_one_stack(earlier.environment, start.environment, name)
    if {outcome.cell for outcome in earlier.outcomes} - set(cells):
        raise BadInput(f"{name} holds cells that this run does not select. Resume with the same suite and --only.")
    return dataclasses.replace(start, outcomes=earlier.outcomes, seconds=earlier.seconds)


class _Tally:
    """The results so far, in the order of the cells."""

    def __init__(self, cells: Sequence[Cell], before: Results) -> None:
        self._cells, self._before = cells, before
        self._started = time.monotonic()
        self.outcomes = {outcome.cell: outcome for outcome in before.outcomes}

    def results(self) -> Results:
        ordered = tuple(self.outcomes[cell] for cell in self._cells if cell in self.outcomes)
        seconds = self._before.seconds + time.monotonic() - self._started
        return dataclasses.replace(self._before, outcomes=ordered, seconds=seconds)


def _prove_the_rest(launcher: Launcher, cells: Sequence[Cell], tally: _Tally, options: argparse.Namespace) -> None:
    left = [cell for cell in cells if cell not in tally.outcomes]
    kind = Gate if options.expect is Expectation.MATCH else Prover
    prover = kind(launcher, [*([options.matrix.parent] if options.matrix else []), Path()], options.timeout)
    for cell in left:  # a broken workload is refused, and all imports are done, before any file is written
        prover.predict(cell)

    def save() -> None:
        if options.json and not is_stream(options.json):
            write_results(tally.results(), options.json, None)

    with saved_as_it_goes(save) as changed, progress(len(tally.outcomes), len(cells)) as advance:

        def keep(outcome: Outcome) -> None:
            tally.outcomes[outcome.cell] = outcome
            changed()
            advance(sum(not kept.as_expected for kept in tally.outcomes.values()))

        run_cells(launcher, prover, left, options.jobs, keep)


def run(options: argparse.Namespace) -> int:
    earlier = read_results(options.resume) if options.resume else None
    if earlier:
        part = ["--shard", f"{earlier.shard.index}/{earlier.shard.count}"] if earlier.shard else []
        ranks.recall(options, configure, [*earlier.arguments, *part])
    options.expect = Expectation(options.expect or Expectation.CATALOGUE)
    try:
        return _run(options, earlier)
    except (CannotRun, OSError) as error:
        if options.expect is Expectation.MATCH:
            raise Untestable(str(error)) from error
        raise


def _run(options: argparse.Namespace, earlier: Results | None) -> int:
    suite = suites.load_suite(options.matrix, options.suite)
    cells, shard = suite.cells(options.only), None
    if options.shard is not None:
        cells, shard = shards.shard(cells, options.shard)
    with ranks.launcher_for(options, sorted(set().union(*map(support.packages, cells)))) as launcher:
        if launcher is None:
            return 0
        arguments = _arguments(options, suite.name)
        start = Results(launcher.environment, suite.name, (), len(cells), arguments, shard, expect=options.expect)
        tally = _Tally(cells, _resumed(earlier, start, cells, options.resume) if earlier else start)
        preflight(launcher, max(cell.world_size for cell in cells))
        try:
            _prove_the_rest(launcher, cells, tally, options)
        except BaseException:
            if tally.outcomes:
                path, kept = options.json or ranks.rescue_file(), len(tally.outcomes)
                write_results(tally.results(), path, options.html)
                say(f"Kept {kept} of {len(cells)} results. Continue with: ddp-repro matrix --resume {path}")
            raise
    final = tally.results()
    try:
        write_results(final, options.json, options.html)
    finally:
        show(matrix_report(final))
    return exit_status(final)
