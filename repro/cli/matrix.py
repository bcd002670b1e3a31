"""``ddp-repro matrix``."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import matrix
from ..cell import Cell, Framework
from ..errors import BadInput
from ..launch import cluster
from ..launch.devices import BACKENDS
from ..launch.launcher import Launcher
from ..outcome import Environment, Outcome, Results
from ..proof.prover import Prover
from ..proof.runner import run_cells
from ..report.terminal import matrix_report
from .arguments import count, seconds
from .console import progress, say, show
from .results import add_output_options, exit_status, read_results, write_results


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--matrix", type=Path, metavar="FILE", help="a matrix.yaml of your own")
    add("--suite", metavar="NAME", help="core (the default), workloads, frameworks, or one of your file")
    add("--only", nargs="+", action="extend", default=[], metavar="AXIS=VALUE", help="run only these cells")
    add("--backend", choices=BACKENDS, default="auto", help="auto is nccl with GPUs, and gloo without")
    add("--jobs", type=count, metavar="N", help="cells at once (default: as many as fill the machine)")
    add("--timeout", type=seconds, metavar="SECONDS", help="when a cell counts as hung")
    add(
        "--with",
        dest="requirements",
        nargs="+",
        action="extend",
        default=[],
        metavar="REQUIREMENT",
        help="run on another stack, such as torch==2.0.1",
    )
    add("--shard", metavar="I/N", help="run part I of N; join the parts with ddp-repro merge")
    add("--resume", type=Path, metavar="FILE", help="keep the results of an interrupted run, and run the rest")
    add_output_options(parser)


def _arguments(options: argparse.Namespace, suite: str) -> tuple[str, ...]:
    """The flags that choose the cells and the stack, with ``--only`` last."""
    words = ["--matrix", str(options.matrix)] if options.matrix else []
    words += ["--suite", suite] if options.matrix or suite != matrix.DEFAULT_SUITE else []
    words += ["--backend", options.backend] if options.backend != "auto" else []
    words += ["--timeout", f"{options.timeout:g}"] if options.timeout else []
    words += [word for requirement in options.requirements for word in ("--with", requirement)]
    return (*words, *(["--only", *options.only] if options.only else []))


def _recall(options: argparse.Namespace, earlier: Results) -> None:
    """``--resume FILE`` alone is enough: what the command line leaves out comes from the file."""
    parser = argparse.ArgumentParser(prog=f"the arguments in {options.resume}")
    configure(parser)
    shard = ["--shard", f"{earlier.shard.index}/{earlier.shard.count}"] if earlier.shard else []
    for name, value in vars(parser.parse_args([*earlier.arguments, *shard])).items():
        if getattr(options, name) == parser.get_default(name):
            setattr(options, name, value)
    options.json = options.json or options.resume


def _resumed(earlier: Results, cells: Sequence[Cell], environment: Environment, name: Path) -> list[Outcome]:
    if mixed := earlier.environment.differences(environment):
        raise BadInput(f"{name} and this run are on different stacks: {mixed}. Start again without --resume.")
    if {outcome.cell for outcome in earlier.outcomes} - set(cells):
        raise BadInput(f"{name} holds cells that this run does not select. Resume with the same suite and --only.")
    return list(earlier.outcomes)


@contextlib.contextmanager
def _interpreter(requirements: Sequence[str], cells: Sequence[Cell]) -> Iterator[Path | None]:
    if not requirements:
        yield None
        return
    from ..versions.environments import stack

    frameworks = {cell.framework for cell in cells}
    standalone = any(wanted.lower().replace("_", "-").startswith("pytorch-lightning") for wanted in requirements)
    needed = {
        "torch": True,
        "numpy": True,
        # Before 1.8 the name belonged to an unrelated project.
        "lightning>=1.8": bool(frameworks & {Framework.LIGHTNING, Framework.FABRIC}) and not standalone,
        "accelerate": bool(frameworks & {Framework.ACCELERATE, Framework.HF_TRAINER}),
        "transformers": Framework.HF_TRAINER in frameworks or any(cell.workload == "bert" for cell in cells),
    }
    with stack(requirements, companions=[name for name, wanted in needed.items() if wanted], progress=say) as python:
        yield python


def _rescue_file() -> Path:
    names = (f"ddp-repro-interrupted{f'-{n}' if n > 1 else ''}.json" for n in itertools.count(1))
    return Path(next(name for name in names if not os.path.lexists(name)))


def run(options: argparse.Namespace) -> int:
    earlier = read_results(options.resume) if options.resume else None
    if earlier:
        _recall(options, earlier)
    suite = matrix.load_suite(options.matrix, options.suite)
    cells, shard = suite.cells(options.only), None
    if options.shard is not None:
        cells, shard = matrix.shard(cells, options.shard)
    node = cluster.node_of_this_process()
    if node and not node.speaks_for_its_machine:
        return 0

    started = time.monotonic()
    with contextlib.ExitStack() as resources:
        python = resources.enter_context(_interpreter(options.requirements, cells))
        if node and node.index:
            cluster.serve(resources.enter_context(Launcher(options.backend, python)), node)
            return 0
        launcher = cluster.Head(options.backend, python, node) if node else Launcher(options.backend, python)
        resources.enter_context(launcher)
        environment = launcher.environment
        outcomes = _resumed(earlier, cells, environment, options.resume) if earlier else []

        def results() -> Results:
            found = {outcome.cell: outcome for outcome in outcomes}
            ordered = tuple(found[cell] for cell in cells if cell in found)
            taken = time.monotonic() - started + (earlier.seconds if earlier else 0)
            return Results(environment, suite.name, ordered, len(cells), _arguments(options, suite.name), shard, taken)

        finished = {outcome.cell for outcome in outcomes}
        prover = Prover(launcher, [*([options.matrix.parent] if options.matrix else []), Path()], options.timeout)
        try:
            with progress(len(outcomes), len(cells)) as advance:

                def keep(outcome: Outcome) -> None:
                    outcomes.append(outcome)
                    advance(sum(not kept.as_expected for kept in outcomes))

                run_cells(launcher, prover, [cell for cell in cells if cell not in finished], options.jobs, keep)
        except BaseException:
            if outcomes:
                path = options.json or _rescue_file()
                write_results(results(), path, options.html)
                say(f"Kept {len(outcomes)} of {len(cells)} results. Continue with: ddp-repro matrix --resume {path}")
            raise
    final = results()
    try:
        write_results(final, options.json, options.html)
    finally:
        show(matrix_report(final))
    return exit_status(final)
