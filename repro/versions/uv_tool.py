"""Running uv, and telling a release that will not install from a machine that cannot install."""

from __future__ import annotations

import importlib.metadata
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence

from packaging.specifiers import SpecifierSet
from uv import find_uv_bin

from ..core.dependencies import declared
from ..core.errors import CannotRun

TIMEOUT = 3600  # a CUDA build of torch is 3 GB
# Of a long error, uv's opening says what failed and its end says why.
_KEPT_START, _KEPT_END = 400, 200

# These would change what is installed, or where.
_OVERRULED = (
    *("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "PYTHONHOME", "UV_PYTHON", "UV_SYSTEM_PYTHON", "UV_NO_CACHE"),
    *("UV_CONSTRAINT", "UV_OVERRIDE", "UV_EXCLUDE", "UV_EXCLUDE_NEWER", "UV_RESOLUTION", "UV_REQUIRE_HASHES"),
)
_DISK_FULL = re.compile(r"No space left on device|quota exceeded|File too large", re.IGNORECASE)
_UNREACHABLE = re.compile(
    r"error sending request|Request failed after|HTTP status server error|network timeout|error decoding response body"
    r"|Network connectivity is disabled|\b(401 Unauthorized|403 Forbidden|429 Too Many Requests)"
)
_MACHINE = re.compile(
    r"Failed to parse: `[^`]*\.toml`|Failed to (initialize cache|write to the \w+ cache)|when waiting for lock"
    r"|(Permission denied|Read-only file system|Too many open files|Cannot allocate memory) \(os error"
)


class Uninstallable(CannotRun):
    """The fault lies with these releases, so a search may skip them and go on."""


def without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "***@", text)


def _require_an_admitted_release(said: str) -> None:
    """The user may have upgraded uv after installing us. Its strictness must not be blamed on an old package."""
    admitted, installed = declared()["uv"], importlib.metadata.version("uv")
    if not SpecifierSet(admitted).contains(installed, prereleases=True):
        raise CannotRun(
            f"uv {installed} rejects metadata that earlier releases of it accept. "
            f"Run: {sys.executable} -m pip install 'uv{admitted}'\n{cause(said)}"
        )


def uv(*arguments: object, settings: Mapping[str, str | None] | None = None, locks: Sequence[int] = ()) -> str:
    """uv's standard output. ``settings`` are environment variables; ``None`` unsets one.

    uv inherits ``locks``, so that if we are killed, nobody builds in a folder that it is still filling.
    """
    variables = {**os.environ, **dict.fromkeys(_OVERRULED), **(settings or {}), "UV_NO_WRAP": "1"}
    try:
        done = subprocess.run(
            [find_uv_bin(), "--color=never", "--no-progress", "--no-python-downloads", *map(str, arguments)],
            env={name: value for name, value in variables.items() if value is not None},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT,
            pass_fds=locks,
        )
    except subprocess.TimeoutExpired:
        raise CannotRun(f"uv did not finish in {TIMEOUT} s. Check the connection to the index, then retry.") from None
    if done.returncode == 0:
        return done.stdout
    said = without_passwords(done.stderr.strip())
    if _DISK_FULL.search(said):
        raise CannotRun(
            f"the disk is full. Run `ddp-repro cache --clear`, or set DDP_REPRO_CACHE to a larger disk. {cause(said)}"
        )
    if _UNREACHABLE.search(said):
        raise CannotRun(f"cannot reach the package index. Check the network and its settings. {cause(said)}")
    if done.returncode < 0 or _MACHINE.search(said):
        raise CannotRun(f"uv failed with status {done.returncode}. {cause(said)}")
    if "invalid metadata" in said:
        _require_an_admitted_release(said)
    raise Uninstallable(said)


def cause(said: str) -> str:
    """uv's error on one line, without the progress and warnings before it."""
    error = re.search(r"^(error:|\s*\u00d7)(.*)", said, re.MULTILINE | re.DOTALL)
    text = " ".join((error.group(2) if error else said).split())
    if len(text) > _KEPT_START + _KEPT_END:
        text = f"{text[:_KEPT_START]} ... {text[-_KEPT_END:]}"
    return f"uv says: {text}"
