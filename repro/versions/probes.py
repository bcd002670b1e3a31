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

from ..core.errors import SKIP_STATUS, BadInput, CannotRun
from ..core.outcome import Verdict
from ..launch.devices import HIDDEN
from . import process
from .cache import Stack
from .environments import activated
from .index import Release
from .trial import EnvironmentFault, ProbeResult, Result

RESULTS = {Verdict.MATCH: Result.GOOD, Verdict.UNSUPPORTED: Result.UNSUPPORTED, Verdict.INCONCLUSIVE: Result.SKIPPED}
_LONGEST_DETAIL = 240  # three lines of a terminal; the log has the rest
_LARGEST_SCRIPT = 10**7  # bytes. A larger file that a command names is data, and too slow to hash
_LONGEST_SHEBANG = 256  # all that Linux reads of one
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

    def companions(self, package: str, others: Sequence[str]) -> tuple[str, ...]:
        """What it needs installed besides ``package`` and the requirements that the user gave."""

    def unmet(self, release: Release) -> str:
        """Why it cannot run on a release, if that is known without building an environment."""

    def run(self, stack: Stack, package: str, log: Path) -> ProbeResult: ...


def brief(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_DETAIL else text[: _LONGEST_DETAIL - len("...")] + "..."


def last_error(output: str) -> str:
    """The program's own last error, or else its launcher's, or else its last line."""
    own = of_launcher = last_line = ""
    for line in filter(str.strip, output.splitlines()):
        last_line = line
        if found := _ERROR_LINE.search(line):
            error = line[found.start() :]
            if _LAUNCHER.search(error):
                of_launcher = error
            else:
                own = error
    return brief(own or of_launcher or last_line)


def stop_if_disk_full(output: str, log: Path) -> None:
    if re.search(r"\[Errno (28|122)\]|No space left on device", output):
        raise CannotRun(f"the disk is full, so the run proves nothing (see {log}). Free some space, then resume.")


def _top_level_names(stack: Stack, package: str) -> set[str]:
    folders = list(map(str, stack.folder.glob("lib/python*/site-packages")))
    names = set()
    for distribution in importlib.metadata.distributions(name=package, path=folders):
        for file in distribution.files or ():
            is_package = file.parts[1:] == ("__init__.py",)
            is_module = len(file.parts) == 1 and file.suffix in (".py", ".so")
            if is_package or is_module:
                names.add(file.parts[0].partition(".")[0])
    return names


def _modules(stack: Stack, package: str) -> list[str]:
    """The module that is named after the package, or else all its public ones."""
    if stack.modules:
        return list(stack.modules)
    namesakes, public = [], []
    for name in sorted(_top_level_names(stack, package)):
        if name.lower() == package.replace("-", "_"):
            namesakes.append(name)
        elif name.isidentifier() and not name.startswith(("_", "test")):
            public.append(name)
    return namesakes or public


def import_failure(stack: Stack, package: str, log: Path) -> ProbeResult | None:
    """A skip, if the package does not import there."""
    if not (modules := _modules(stack, package)):
        return None
    command = [str(stack.interpreter), "-c", _IMPORT, *modules]
    status = process.run(command, activated(stack), log, IMPORT_TIMEOUT, stack.folder)
    output = log.read_text(errors="replace")
    if status != 0:
        stop_if_disk_full(output, log)
        why = last_error(output) or _ending(status, IMPORT_TIMEOUT)
        return ProbeResult(Result.SKIPPED, f"does not import: {why}", mishap=EnvironmentFault.MISSING_MODULE)
    found = re.search(r"^imported from (/.*)$", output, re.MULTILINE)
    if found and not Path(found[1]).resolve().is_relative_to(stack.folder.resolve()):
        raise BadInput(f"{found[1]} hides the release of {package} that is under test. Take it off PYTHONPATH.")
    return None


def failure(result: Result, detail: str, stack: Stack, package: str) -> ProbeResult:
    """A late import of a missing dependency is no change of the failure: the release never got that far."""
    missing = re.search(r"No module named '(\w+)", detail)
    if missing and missing[1] not in _modules(stack, package):
        return ProbeResult(
            Result.SKIPPED if result is Result.CHANGED else result, detail, mishap=EnvironmentFault.MISSING_MODULE
        )
    error = _ERROR_LINE.search(detail)
    return ProbeResult(result, detail, error[0].rstrip(": ") if error else "")


def seen_as(verdict: Verdict, detail: str, symptom: str) -> ProbeResult:
    """Any failure is bad. The search counts one whose ``symptom`` is not the bad end's as changed."""
    if verdict in RESULTS:
        return ProbeResult(RESULTS[verdict], detail)
    return ProbeResult(Result.BAD, detail, symptom=symptom)


def _ending(status: int | None, timeout: float) -> str:
    if status is None:
        return f"timed out after {timeout:g} s"
    return f"exit status {status}" if status >= 0 else f"killed by signal {-status} ({signal.strsignal(-status)})"


def command_identity(command: Sequence[str]) -> list[object]:
    """Its words, its folder, and the contents of the scripts that it names."""
    digests = []
    for word in command:
        if os.path.isfile(word) and os.access(word, os.R_OK) and os.path.getsize(word) < _LARGEST_SCRIPT:
            digests.append(hashlib.sha256(Path(word).read_bytes()).hexdigest())
    return [list(command), os.getcwd(), digests]


def command_variables(stack: Stack, backend: str) -> dict[str, str]:
    """A command sees the GPUs only on NCCL: an old CUDA build has no kernels for a new card."""
    return activated(stack) | ({} if backend == "nccl" else HIDDEN)


@dataclass(frozen=True)
class CommandProbe:
    """Exit status 0 is good and 125 a skip. Any other end is bad, unless the output lacks ``match``."""

    command: Sequence[str]
    match: re.Pattern[str] | None
    timeout: float
    backend: str = "auto"

    @property
    def identity(self) -> object:
        return [*command_identity(self.command), self.match and self.match.pattern, self.timeout, self.backend]

    def companions(self, package: str, others: Sequence[str]) -> tuple[str, ...]:
        return ()

    def unmet(self, release: Release) -> str:
        return ""

    def run(self, stack: Stack, package: str, log: Path) -> ProbeResult:
        if skip := import_failure(stack, package, log):
            return skip
        if problem := runs_outside(self.command[0], stack):
            log.write_text(f"{problem}\n", errors="replace")
            return ProbeResult(Result.SKIPPED, problem)
        status = process.run(self.command, command_variables(stack, self.backend), log, self.timeout)
        output = log.read_text(errors="replace")
        if status == 0:
            return ProbeResult(Result.GOOD)
        ending = _ending(status, self.timeout)
        if status == SKIP_STATUS:
            return ProbeResult(Result.SKIPPED, ending)
        matched = self.match.search(output) if self.match else None
        if matched:
            line = output[output.rfind("\n", 0, matched.start()) + 1 :].partition("\n")[0]
            return ProbeResult(Result.BAD, f"{ending}: {brief(line)}")
        stop_if_disk_full(output, log)
        result = Result.CHANGED if self.match else Result.BAD
        if status is None:
            return ProbeResult(result, ending, mishap=EnvironmentFault.TIMEOUT)
        error = last_error(output)
        return failure(result, f"{ending}: {error}" if error else ending, stack, package)


def runs_outside(name: str, stack: Stack) -> str:
    """Why the command would not run in this environment. The user's own pytest would test the user's own stack."""
    if not (found := shutil.which(name, path=activated(stack)["PATH"])):
        return f"{name!r} is not an executable. Check the command, or add the package that has it with --with"
    if Path(found).absolute().parent == stack.interpreter.parent:
        return ""
    with open(found, "rb") as file:
        first = file.readline(_LONGEST_SHEBANG)
    is_python = re.fullmatch(r"python[\d.]*", Path(found).name)
    if is_python or re.match(rb"#! ?/\S*python[\d.]*\s", first) or Path(found).parent.name == "shims":
        return (
            f"{found} runs another Python than the release's. Start the command with plain `python`, "
            "or add the package that has it with --with"
        )
    return ""
