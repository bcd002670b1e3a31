"""From requirements and a date to the exact packages of an environment. Nothing is installed here."""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import Requirement

from . import pythons
from .index import Index, Release
from .kept import KeptPackages
from .pythons import Python
from .requirements import admitted, any_dated, newest_pin_date, out_by, parse, pinned
from .resolution import Plan, Resolution
from .uv_tool import Uninstallable, cause


@dataclass(frozen=True)
class Request:
    """What is wanted of an environment.

    Without ``as_of``, the date is that of the newest exact pin. ``companions`` are left out if they did not exist
    by then. ``held`` are versions to keep wherever the requirements, the Python and the date allow. Without ``python``,
    those in ``prefer`` are tried first.
    """

    requirements: tuple[str, ...]
    python: str | None = None
    as_of: datetime.date | None = None
    companions: tuple[str, ...] = ()
    held: Mapping[str, str] = field(default_factory=dict)
    prefer: tuple[str, ...] = ()
    kept: KeptPackages = field(default_factory=KeptPackages)


def _seeds(python: Python, date: datetime.date | None, index: Index) -> list[Requirement]:
    """Before 3.12 every venv had setuptools, and torch 2.1, for one, uses it without saying so."""
    seeded = python.version.minor < 12 and any(map(python.has_wheel, out_by(date, index.releases("setuptools"))))
    return [Requirement("setuptools")] if seeded else []


def _attempts(candidates: Sequence[Python], date: datetime.date | None) -> Iterator[tuple[Python, bool]]:
    """Each Python to try, and whether it may have compiled packages and builds from source.

    A Python too new for the date is a last resort, unless all is pure Python: old sources seldom build on it, and
    first wheels are previews (torch 1.13 has one for 3.11, in which parts of torch.distributed do not import).
    """
    for python in candidates:
        yield python, python.established_by(date)
    for python in candidates:
        if not python.established_by(date):
            yield python, True


def _wheels_only(python: Python, needs: Sequence[Sequence[Release]]) -> list[str]:
    """Building torch or Bagua from source takes hours, and Bagua's setup.py downloads as it runs."""
    return [f"--only-binary={releases[0].package}" for releases in needs if any(map(python.has_wheel, releases))]


def resolve(request: Request, index: Index, downloads: Path) -> Plan:
    """Raises ``Uninstallable`` if the requirements resolve on no installed Python."""
    requirements = list(map(parse, request.requirements))
    date = request.as_of or newest_pin_date(requirements, index)
    needs, named, exempt = [], set(), set()
    for requirement in requirements:
        releases = admitted(requirement, index)
        in_time = out_by(date, releases)
        needs.append(in_time or releases)
        named.add(requirement.name)
        # What was asked for by name is installed even if it came later, or has no date.
        if pinned(requirement) or not any_dated(in_time):
            exempt.add(requirement.name)
    for companion in map(parse, request.companions):
        if companion.name not in named and (releases := out_by(date, admitted(companion, index))):
            requirements.append(companion)
            needs.append(releases)

    title = " ".join(request.requirements)
    candidates = pythons.candidates(needs, request.python)
    candidates.sort(key=lambda python: python.name not in request.prefer)
    failure = ""
    for python, compiled in _attempts(candidates, date):
        wheels = _wheels_only(python, needs) if compiled else ["--no-build"]
        resolution = Resolution(index, downloads, python, date, set(exempt), wheels, request.kept)
        try:
            plan = resolution.plan(title, [*requirements, *_seeds(python, date, index)], request.held)
            if compiled or plan.pure:
                return plan
        except Uninstallable as error:
            if compiled and not failure:
                failure = f"on Python {python.name}. {cause(str(error))}"
    raise Uninstallable(f"{title} does not resolve{f' as of {date}' if date else ''} {failure}")
