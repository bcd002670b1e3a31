"""Names every library that a command lacks, before it starts. A checkout runs without being installed."""

from __future__ import annotations

import importlib.util
import platform
import shlex
import sys
from collections.abc import Iterable, Sequence

from ..core.dependencies import declared
from ..core.errors import CannotRun

_DECLARED = declared()
# A node with no network can build no environment, so nobody should have to carry these there.
_ONLY_FOR_ENVIRONMENTS = ("platformdirs", "pypi-simple", "requests", "tomli", "uv")

STACK = ("torch", "lightning", "transformers", "accelerate", "torchdata")
ENVIRONMENTS = tuple(name for name in _DECLARED if name not in STACK)
USUAL = tuple(name for name in ENVIRONMENTS if name not in _ONLY_FOR_ENVIRONMENTS)

_OLDEST_GLIBC = "17"  # the minor version of manylinux2014
_MODULES = {"pyyaml": "yaml", "beautifulsoup4": "bs4"}


def module_of(package: str) -> str:
    return _MODULES.get(package, package.replace("-", "_"))


def missing(packages: Iterable[str]) -> list[str]:
    return [package for package in packages if not importlib.util.find_spec(module_of(package))]


def require(packages: Iterable[str], also_wanted: Iterable[str] = ()) -> None:
    """``also_wanted`` are named in the same breath, to spare a second trip to a node with no network."""
    if absent := missing(packages):
        raise CannotRun(how_to_get([*absent, *missing(also_wanted)]))


def _as_argument(package: str) -> str:
    """pip takes the newest release, which only an upper bound rules out."""
    admitted = _DECLARED.get(package, "")
    return shlex.quote(package + admitted) if "<" in admitted else package


def how_to_get(packages: Sequence[str]) -> str:
    names, machine = " ".join(map(_as_argument, packages)), platform.machine()
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    # pip takes each tag literally, and NVIDIA's wheels have many.
    glibc = platform.libc_ver()[1].partition(".")[2] or _OLDEST_GLIBC
    platforms = f"--platform=manylinux_2_{{{_OLDEST_GLIBC}..{glibc}}}_{machine} --platform=manylinux2014_{machine}"
    return (
        f"this Python lacks {', '.join(packages)}. To install:\n"
        f"  {sys.executable} -m pip install {names}\n"
        "With no network here, fetch the wheels on another machine, in bash:\n"
        f"  python3 -m pip download --dest wheels --only-binary :all: --python-version {python} \\\n"
        f"    {platforms} {names}\n"
        "Then copy the folder here, less any wheel of torch, triton or nvidia if torch is here already, and run:\n"
        f"  {sys.executable} -m pip install --no-index --find-links wheels {names}"
    )
