"""Names every library that a command lacks, before it starts. A checkout runs without being installed."""

from __future__ import annotations

import importlib.util
import platform
import sys
from collections.abc import Iterable, Sequence

from ..core.errors import CannotRun

# By the name that they are imported under.
CATALOGUE = ("packaging",)
LOGS = (*CATALOGUE, "webencodings")
REPORTS = (*CATALOGUE, "numpy", "rich", "jinja2", "cattrs")
CHECK = (*REPORTS, "psutil", "webencodings")
RANKS = (*REPORTS, "cloudpickle", "filelock", "psutil", "yaml", "bs4")
_TOML = ("tomli",) if sys.version_info < (3, 11) else ()
ENVIRONMENTS = (*RANKS, "platformdirs", "uv", "pypi_simple", "requests", *_TOML)

STACK = ("torch", "lightning", "transformers", "accelerate")

_OLDEST_GLIBC = "17"  # the minor version of manylinux2014
_DISTRIBUTIONS = {"yaml": "pyyaml", "bs4": "beautifulsoup4", "pypi_simple": "pypi-simple"}


def missing(modules: Iterable[str]) -> list[str]:
    """The names to install them by."""
    return [_DISTRIBUTIONS.get(module, module) for module in modules if not importlib.util.find_spec(module)]


def require(modules: Iterable[str], also_wanted: Iterable[str] = ()) -> None:
    """``also_wanted`` are named in the same breath, to spare a second trip to a node with no network."""
    if packages := missing(modules):
        raise CannotRun(how_to_get([*packages, *missing(also_wanted)]))


def how_to_get(packages: Sequence[str]) -> str:
    names, machine = " ".join(packages), platform.machine()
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
