"""Which code a package's name stands for in this process: a release as published, a commit, or changed files."""

from __future__ import annotations

import base64
import csv
import hashlib
import importlib
import importlib.util
import json
import os
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ...core.outcome import Origin

UNKNOWN_VERSION = "0+unknown"
_FILES_NAMED = 20  # a patch touches a few. Another release's copy differs in thousands
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Identity:
    """``version`` is ``None`` for an absent package, and ``origin`` for a release as it was published."""

    version: str | None
    origin: Origin | None = None


def identify(package: str) -> Identity:
    """It imports the package only if that is not simply the installed release."""
    module = package.replace("-", "_")
    installed, folder = _distribution(package), _folder(module)
    version = installed.version if installed else None
    if not folder:
        return Identity(version)
    if installed and _owns(installed, module, folder):
        origin = _of_installed(package, installed, folder)
        if not (origin and origin.changed):
            return Identity(version, origin)
    else:
        origin = _of_checkout(package, folder) or _of_copy(package, installed, folder)
    return Identity(_imported_version(module) or version or UNKNOWN_VERSION, origin)


def _distribution(package: str) -> metadata.Distribution | None:
    try:
        return metadata.distribution(package)
    except metadata.PackageNotFoundError:
        return None


def _folder(module: str) -> Path | None:
    spec = importlib.util.find_spec(module)
    return Path(spec.origin).parent if spec and spec.origin and spec.submodule_search_locations else None


def _imported_version(module: str) -> str | None:
    try:
        return str(importlib.import_module(module).__version__)
    except (Exception, SystemExit):  # whatever needs the package reports why it does not import
        return None


def _owns(installed: metadata.Distribution, module: str, folder: Path) -> bool:
    """An editable install leaves its files in the checkout, where its metadata may lie too."""
    is_there = Path(str(installed.locate_file(module))).resolve() == folder.resolve()
    return is_there and not any(folder.parent.glob(f"{module}.egg-info"))


def _of_installed(package: str, installed: metadata.Distribution, folder: Path) -> Origin | None:
    source = json.loads(installed.read_text("direct_url.json") or "{}")
    commit = source.get("vcs_info", {}).get("commit_id")
    changed = list(_unlike_the_record(installed, folder, _installed_at(installed, folder)))
    if "dir_info" in source:  # built from a folder, so the record is not that of any release
        return _origin(package, folder, None, changed, _sources(folder))
    return _origin(package, folder, commit, changed, changed) if commit or changed else None


def _of_copy(package: str, installed: metadata.Distribution | None, folder: Path) -> Origin | None:
    if not (installed and any(_recorded(installed, folder.name))):
        return _origin(package, folder, None, [], _sources(folder))
    changed = list(_unlike_the_record(installed, folder, installed_at=0))
    return _origin(package, folder, None, changed, changed) if changed else None


def _of_checkout(package: str, folder: Path) -> Origin | None:
    commit = _git(folder, "rev-parse", "HEAD").strip()
    if not (commit and _git(folder, "ls-files", "__init__.py")):  # a copy may merely lie in some repository
        return None
    prefix = _git(folder, "rev-parse", "--show-prefix").rstrip("\n")
    changed = []
    for entry in _git(folder, "status", "--porcelain", "-z", "--no-renames", "-uall", ".").split("\0"):
        if entry and not entry.endswith(".pyc"):
            changed.append(entry[len("XY ") + len(prefix) :])
    return _origin(package, folder, commit, changed, changed)


def _git(folder: Path, *arguments: str) -> str:
    """Empty if it fails. It writes nothing, and ignores the repository of a hook that we may run in."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError:
        return ""
    return "" if done.returncode else os.fsdecode(done.stdout)


def _origin(package: str, folder: Path, commit: str | None, changed: list[str], telling: Iterable[str]) -> Origin:
    """``telling`` are the files whose contents tell this variant from another."""
    hashes = [(name, _hash(folder / name)) for name in sorted(telling)]
    digest = hashlib.sha256(json.dumps(hashes).encode()).hexdigest()[:12] if hashes else ""
    named = tuple(f"{folder.name}/{name}" for name in sorted(changed)[:_FILES_NAMED])
    return Origin(package, commit, named, digest)


def _sources(folder: Path) -> list[str]:
    return [str(file.relative_to(folder)) for file in folder.rglob("*.py")]


def _installed_at(installed: metadata.Distribution, folder: Path) -> float:
    """An installer writes the record last."""
    records = folder.parent.glob(f"{folder.name}-{installed.version}.dist-info/RECORD")
    return max((record.stat().st_mtime for record in records), default=0)


def _recorded(installed: metadata.Distribution, module: str) -> Iterator[tuple[str, str]]:
    """The name and hash of each file of code. conda rewrites libraries after their hashes were taken."""
    is_conda = (installed.read_text("INSTALLER") or "").strip() == "conda"
    for row in csv.reader((installed.read_text("RECORD") or "").splitlines()):
        top, _, name = row[0].partition("/") if row else ("", "", "")
        if top == module and name.endswith(".py" if is_conda else (".py", ".so")) and row[1].startswith("sha256="):
            yield name, row[1][len("sha256=") :]


def _unlike_the_record(installed: metadata.Distribution, folder: Path, installed_at: float) -> Iterator[str]:
    """Only files that were touched since ``installed_at`` are read: torch's are gigabytes."""
    for name, recorded in _recorded(installed, folder.name):
        try:
            status = os.stat(os.path.join(folder, name))
        except OSError:
            yield name
            continue
        # No tool can set ctime back, but a new hard link moves it, which is too little reason to read a library.
        touched = status.st_ctime if name.endswith(".py") else status.st_mtime
        if touched >= installed_at and _hash(folder / name) != recorded:
            yield name


def _hash(file: Path) -> str:
    """As a wheel's record writes it. Empty for a file that is gone."""
    digest = hashlib.sha256()
    try:
        with file.open("rb") as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                digest.update(chunk)
    except OSError:
        return ""
    return base64.urlsafe_b64encode(digest.digest()).rstrip(b"=").decode()
