"""What a search asks of each environment, and the user's own command as one such question."""

from __future__ import annotations

import hashlib
import importlib.metadata
import os
import re
import shutil
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..errors import BadInput, CannotRun
from . import process
from .cache import Stack
from .environments import activated
from .index import Release
from .trial import Mishap, Result, Seen

SKIP_STATUS = 125
IMPORT_TIMEOUT = 300  # the first import of torch compiles it

# One module is enough: wheels carry stray top-level folders, such as their tests.
_IMPORT = """
import importlib, sys, traceback
for name in sys.argv[1:]:
    try:
        print("\\nimported from", importlib.import_module(name).__file__)
        break
    except BaseException:
        traceback.print_exc()
else:
    sys.exit(1)
"""
_ERROR_LINE = re.compile(r"\b[A-Za-z_][\w.]*(Error|Exception)(: |$)")
# What a launcher says after a rank has raised the real error.
_LAUNCHER = re.compile(r"ChildFailedError|ProcessRaisedException|ProcessExitedException|CalledProcessError")


class Probe(Protocol):
    @property
    def identity(self) -> object:
        """All that its results depend on, as JSON."""

    def unmet(self, release: Release) -> str:
        """Why it cannot run on a release, if that is known without building an environment."""

    def run(self, stack: Stack, package: str, log: Path) -> Seen: ...


def brief(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 240 else f"{text[:237]}..."


def last_error(output: str) -> str:
    lines = [line for line in output.splitlines() if line.strip()]
    errors = [line[found.start() :] for line in lines if (found := _ERROR_LINE.search(line))]
    return brief(([line for line in errors if not _LAUNCHER.search(line)] or errors or lines or [""])[-1])


def stop_if_disk_full(output: str, log: Path) -> None:
    if re.search(r"\[Errno (28|122)\]|No space left on device", output):
        raise CannotRun(f"the disk is full, so the run proves nothing (see {log}). Free some space, then resume.")


def _modules(stack: Stack, package: str) -> list[str]:
    folders = [str(folder) for folder in stack.folder.glob("lib/python*/site-packages")]
    names = {
        file.parts[0].partition(".")[0]
        for distribution in importlib.metadata.distributions(name=package, path=folders)
        for file in distribution.files or ()
        if file.parts[1:] == ("__init__.py",) or (len(file.parts) == 1 and file.suffix in (".py", ".so"))
    }
    own = [name for name in names if name.lower() == package.replace("-", "_")]
    return own or sorted(name for name in names if name.isidentifier() and not name.startswith(("_", "test")))


def import_failure(stack: Stack, package: str, log: Path) -> Seen | None:
    """A skip, if the package does not import there."""
    if not (modules := _modules(stack, package)):
        return None
    command = [str(stack.interpreter), "-c", _IMPORT, *modules]
    status = process.run(command, activated(stack), log, IMPORT_TIMEOUT, stack.folder)
    output = log.read_text(errors="replace")
    if status != 0:
        stop_if_disk_full(output, log)
        why = last_error(output) or _ending(status, IMPORT_TIMEOUT)
        return Seen(Result.SKIPPED, f"does not import: {why}", mishap=Mishap.MISSING_MODULE)
    found = re.search(r"^imported from (/.*)$", output, re.MULTILINE)
    if found and not Path(found[1]).resolve().is_relative_to(stack.folder.resolve()):
        raise BadInput(f"{found[1]} hides the release of {package} that is under test. Take it off PYTHONPATH.")
    return None


def failure(result: Result, detail: str, stack: Stack, package: str) -> Seen:
    """A late import of a missing dependency is no change of the failure: the release never got that far."""
    missing = re.search(r"No module named '(\w+)", detail)
    if missing and missing[1] not in _modules(stack, package):
        return Seen(Result.SKIPPED if result is Result.CHANGED else result, detail, mishap=Mishap.MISSING_MODULE)
    error = _ERROR_LINE.search(detail)
    return Seen(result, detail, error[0].rstrip(": ") if error else "")


def _ending(status: int | None, timeout: float) -> str:
    if status is None:
        return f"timed out after {timeout:g} s"
    return f"exit status {status}" if status >= 0 else f"killed by signal {-status} ({signal.strsignal(-status)})"


@dataclass(frozen=True)
class CommandProbe:
    """Exit status 0 is good and 125 a skip. Any other end is bad, unless the output lacks ``match``."""

    command: Sequence[str]
    match: re.Pattern[str] | None
    timeout: float

    @property
    def identity(self) -> object:
        files = [Path(word) for word in self.command if os.path.isfile(word) and os.access(word, os.R_OK)]
        digests = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.stat().st_size < 10**7]
        return [list(self.command), self.match and self.match.pattern, self.timeout, os.getcwd(), digests]

    def unmet(self, release: Release) -> str:
        return ""

    def run(self, stack: Stack, package: str, log: Path) -> Seen:
        if skip := import_failure(stack, package, log):
            return skip
        variables = activated(stack)
        if problem := self._outside(stack, variables["PATH"]):
            log.write_text(f"{problem}\n")
            return Seen(Result.SKIPPED, problem)
        status = process.run(self.command, variables, log, self.timeout)
        output = log.read_text(errors="replace")
        if status == 0:
            return Seen(Result.GOOD)
        ending = _ending(status, self.timeout)
        if status == SKIP_STATUS:
            return Seen(Result.SKIPPED, ending)
        matched = self.match.search(output) if self.match else None
        if matched:
            line = output[output.rfind("\n", 0, matched.start()) + 1 :].partition("\n")[0]
            return Seen(Result.BAD, f"{ending}: {brief(line)}")
        stop_if_disk_full(output, log)
        result = Result.CHANGED if self.match else Result.BAD
        if status is None:
            return Seen(result, ending, mishap=Mishap.TIMEOUT)
        error = last_error(output)
        return failure(result, f"{ending}: {error}" if error else ending, stack, package)

    def _outside(self, stack: Stack, path: str) -> str:
        """Why the command would not run in this environment. The user's own pytest would test the user's own stack."""
        name = self.command[0]
        if not (found := shutil.which(name, path=path)):
            return f"{name!r} is not an executable. Check the command, or add the package that has it with --with"
        if Path(found).absolute().parent == stack.interpreter.parent:
            return ""
        with open(found, "rb") as file:
            first = file.readline(200)
        is_python = re.fullmatch(r"python[\d.]*", Path(found).name)
        if is_python or re.match(rb"#! ?/\S*python[\d.]*\s", first) or Path(found).parent.name == "shims":
            return (
                f"{found} runs another Python than the release's. Start the command with plain `python`, "
                "or add the package that has it with --with"
            )
        return ""
