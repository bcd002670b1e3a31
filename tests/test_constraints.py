"""The pinned versions that a clone installs."""

from pathlib import Path

import pytest
import tomli
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", ["constraints.txt", "constraints-newest.txt"])
def test_every_dependency_has_a_plain_pin_that_the_package_admits(name):
    lines = [line for line in (ROOT / name).read_text().splitlines() if not line.startswith("#")]
    pins = {}
    for pin in map(Requirement, lines):  # an option, such as an index's address, is no requirement
        (clause,) = pin.specifier
        assert (clause.operator, pin.url) == ("==", None), pin
        pins.setdefault(pin.name, []).append(clause.version)
    settings = tomli.loads((ROOT / "pyproject.toml").read_text())
    wanted = [*settings["build-system"]["requires"], *settings["project"]["dependencies"], "nox"]
    for extra in settings["project"]["optional-dependencies"].values():
        wanted += extra
    for need in map(Requirement, wanted):
        versions = pins.get(canonicalize_name(need.name), [])
        admitted = versions and all(map(need.specifier.contains, versions))
        assert admitted or need.name == "ddp-repro", f"{need} is pinned at {versions}. Run: nox -s pins"
