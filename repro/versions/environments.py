"""Environments with other releases, built by uv and cached. The user's own environment is never touched."""

from __future__ import annotations

import contextlib
import datetime
import importlib.metadata
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from packaging.version import Version

from ..core.errors import BadInput
from . import bytecode
from .cache import GB, Cache, Progress, Stack
from .index import Index
from .requirements import as_pins, parse
from .resolution import Plan
from .resolve import Request, resolve
from .uv_tool import Uninstallable, cause, uv

UNPACKED = 2.5  # an installed wheel is about this many times its download
_WORTH_SAYING = GB / 10  # a smaller download takes no time, and would print as 0.0 GB


def _silent(message: str) -> None:
    pass


class Builder:
    """Turns requests into environments, from one index into one cache."""

    def __init__(self, progress: Progress = _silent) -> None:
        self.cache = Cache.configured()
        self.index = Index()
        self.progress = progress
        self._plans: dict[str, Plan] = {}

    def plan(self, request: Request) -> Plan:
        """The same request always gets the same plan, even if the index gains a release meanwhile."""
        if (name := repr(request)) not in self._plans:
            self.cache.root.mkdir(parents=True, exist_ok=True)
            self._plans[name] = resolve(request, self.index, self.cache.downloads)
        return self._plans[name]

    @contextlib.contextmanager
    def built(self, plan: Plan) -> Iterator[Stack]:
        """The environment, safe from eviction until the block ends."""
        with self.cache.using(plan.key):
            if not (found := self.cache.find(plan.key)):
                with self.cache.changing(self.progress) as lock:
                    found = self.cache.find(plan.key) or self._build(plan, lock)
                bytecode.prepare(found, self.cache.stacks())
            self.cache.touch(plan.key)
            yield found

    def _build(self, plan: Plan, lock: int) -> Stack:
        download = sum(plan.sizes[name] for name in self.cache.lacking(plan.packages))
        self.cache.make_room(int(download * UNPACKED), self.progress)
        to_fetch = f", {download / GB:.1f} GB to fetch" if download > _WORTH_SAYING else ""
        self.progress(f"building {plan.title} on Python {plan.python.name}{to_fetch}")
        folder = self.cache.folder(plan.key)
        common = ("--cache-dir", self.cache.downloads)
        try:
            uv("venv", folder, "--no-project", "--python", plan.python.path, *common, locks=[lock])
            uv(
                *("pip", "install", "--python", folder / "bin" / "python", "--no-deps", "--link-mode=hardlink"),
                *(*common, *plan.flags),
                *as_pins(plan.packages),
                settings=self.index.sources.settings,
                locks=[lock],
            )
            plan.kept.lend(folder, installed=plan.packages)
            self.cache.record(plan.key, plan.title, str(plan.python.version), plan.packages)
        except BaseException as error:
            self.cache.discard(plan.key)
            if isinstance(error, Uninstallable):
                raise Uninstallable(f"{plan.title} does not install. {cause(str(error))}") from None
            raise
        if not (built := self.cache.find(plan.key)):
            raise Uninstallable(f"uv made an environment without a working Python from {plan.python.path}.")
        if self.cache.size() > self.cache.limit:  # the estimate was low
            self.cache.make_room(0, self.progress)
        return built


def activated(environment: Stack) -> dict[str, str]:
    """Our own environment variables, with ``environment`` first on ``PATH``."""
    path = os.pathsep.join([str(environment.interpreter.parent), *os.get_exec_path()])
    variables = {**os.environ, "PATH": path, "VIRTUAL_ENV": str(environment.folder)}
    variables.pop("PYTHONHOME", None)
    return variables


def _installed_here(companions: Sequence[str]) -> dict[str, str]:
    versions = {}
    for companion in companions:
        name = parse(companion).name
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = Version(importlib.metadata.version(name)).public
    return versions


@contextlib.contextmanager
def stack(
    requirements: Sequence[str],
    *,
    python: str | None = None,
    as_of: str | None = None,
    companions: Sequence[str] = (),
    progress: Callable[[str], None] = _silent,
) -> Iterator[Path]:
    """The interpreter of a cached environment, safe from eviction until the block ends.

    ``python`` is like ``"3.9"``; by default, an installed one that the requirements support. Packages are resolved
    as of the date ``as_of``; by default, that of the newest exact pin. ``companions`` are installed too: at the
    version that we have here if that fits, and otherwise as of the date. ddp-repro itself is not installed.
    """
    for text in requirements:
        parse(text)
    try:
        date = datetime.date.fromisoformat(as_of) if as_of else None
    except ValueError:
        raise BadInput(f"{as_of!r} is not a date. Write it like 2023-07-14.") from None
    builder = Builder(progress)
    progress(f"resolving {' '.join(requirements)}")
    plan = builder.plan(Request(tuple(requirements), python, date, tuple(companions), _installed_here(companions)))
    with builder.built(plan) as environment:
        yield environment.interpreter
