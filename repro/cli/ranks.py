"""What ``matrix`` and ``hunt`` share: the stack and the machines that their ranks run on, and resuming a run."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..core.errors import BadInput, CannotRun
from ..core.outcome import Environment
from ..launch import cluster
from ..launch.launcher import Launcher
from . import libraries
from .arguments import add_backend_option, add_only_option, count, seconds
from .streams import say


def add_rank_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_only_option(parser, "run only these cells")
    add_backend_option(parser)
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
    add("--resume", type=Path, metavar="FILE", help="keep the results of an interrupted run, and run the rest")


def rank_arguments(options: argparse.Namespace) -> list[str]:
    """The flags that choose the stack and the cells, with ``--only`` last."""
    words = []
    if options.backend != "auto":
        words += ["--backend", options.backend]
    if options.timeout:
        words += ["--timeout", f"{options.timeout:g}"]
    for requirement in options.requirements:
        words += ["--with", requirement]
    return [*words, "--only", *options.only] if options.only else words


def recall(
    options: argparse.Namespace, configure: Callable[[argparse.ArgumentParser], None], saved: Sequence[str]
) -> None:
    """``--resume FILE`` alone is enough: what the command line leaves out comes from the file."""
    parser = argparse.ArgumentParser(prog=f"the arguments in {options.resume}")
    configure(parser)
    for name, value in vars(parser.parse_args(saved)).items():
        if getattr(options, name) == parser.get_default(name):
            setattr(options, name, value)
    options.json = options.json or options.resume


def require_one_stack(earlier: Environment, now: Environment, name: Path) -> None:
    if mixed := earlier.differences(now):
        raise BadInput(f"{name} and this run are on different stacks: {mixed}. Start again without --resume.")


def rescue_file() -> Path:
    """For the results of an interrupted run that was given no file."""
    names = (f"ddp-repro-interrupted{f'-{n}' if n > 1 else ''}.json" for n in itertools.count(1))
    return Path(next(name for name in names if not os.path.lexists(name)))


def _name_what_is_missing(frameworks: Sequence[str]) -> None:
    """Without torch nothing can run. Without a framework, the other cells still can."""
    missing = libraries.missing(["torch", *frameworks])
    if "lightning" in missing and not libraries.missing(["pytorch_lightning"]):
        missing.remove("lightning")
    if "torch" in missing:
        raise CannotRun(libraries.how_to_get(missing))
    if missing:
        say(f"ddp-repro: some cells cannot run, because {libraries.how_to_get(missing)}")


@contextlib.contextmanager
def _interpreter(requirements: Sequence[str], frameworks: Sequence[str]) -> Iterator[Path | None]:
    if not requirements:
        _name_what_is_missing(frameworks)
        yield None
        return
    libraries.require(libraries.ENVIRONMENTS)
    from ..versions.environments import stack

    companions = ["torch", "numpy", *frameworks]
    if "lightning" in companions:
        companions.remove("lightning")
        if not any(wanted.lower().replace("_", "-").startswith("pytorch-lightning") for wanted in requirements):
            companions.append("lightning>=1.8")  # before 1.8 the name belonged to an unrelated project
    with stack(requirements, companions=companions, progress=say) as python:
        yield python


@contextlib.contextmanager
def launcher_for(options: argparse.Namespace, frameworks: Sequence[str]) -> Iterator[Launcher | None]:
    """``None`` in a process of a cluster that is not its head, once that has done its share."""
    node = cluster.node_of_this_process()
    if node and not node.speaks_for_its_machine:
        yield None
        return
    with _interpreter(options.requirements, frameworks) as python:
        if node and node.index:
            with Launcher(options.backend, python) as worker:
                cluster.serve(worker, node)
            yield None
            return
        with cluster.Head(options.backend, python, node) if node else Launcher(options.backend, python) as launcher:
            yield launcher
