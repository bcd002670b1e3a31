"""Changes to torch's own source. We keep our lines alone, and take their context from the installed package."""

from __future__ import annotations

import difflib
import importlib
import importlib.metadata
import importlib.util
import pkgutil
import textwrap
from pathlib import Path

from ..catalogue import Bug
from ..core.errors import BadInput, CannotRun
from . import changes
from .change import PROVEN_ON, Change
from .edits import Edit, SourceDiffers
from .regression import Regression

__all__ = ["available", "change_for", "diff_for", "torch_folder"]


def available() -> list[str]:
    """The ids of the bugs that have a diff."""
    return sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(changes.__path__))


def change_for(bug: Bug) -> Change:
    if bug.id not in available():
        raise BadInput(f"{bug.id} has no diff: {bug.why_no_diff}. For what to do, run: ddp-repro bugs {bug.id}")
    return importlib.import_module(f"{changes.__name__}.{bug.id.replace('-', '_')}").CHANGE


def diff_for(bug: Bug) -> str:
    """The diff to the torch that this Python would import."""
    change = change_for(bug)
    folder = torch_folder()
    release = _release_in(folder)
    for affected in bug.affected:
        if release and affected.package == "torch" and not affected.covers(release):
            raise BadInput(
                f"{bug.id} is in torch{affected.releases}, and the installed torch is {release}. "
                "Install a release that has the bug to print its diff."
            )
    message = textwrap.dedent(change.message).strip()
    return f"{message}\n\n{_test_plan(change.regression, release)}\n\n{_render(change, folder)}"


def torch_folder() -> Path:
    """The folder that holds ``torch/``. Finding a top-level package does not import it."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise CannotRun("a diff takes its context from the installed torch, and there is none. Install it first.")
    return Path(spec.origin).parent.parent


def _release_in(folder: Path) -> str | None:
    """None for a checkout or a copy, which has no metadata beside it."""
    for installed in importlib.metadata.distributions(name="torch", path=[str(folder)]):
        return installed.version
    return None


def _test_plan(test: Regression, release: str | None) -> str:
    """It claims a result only for the release on which the proof has run."""
    if release and release.partition("+")[0] == PROVEN_ON:
        result = f"On torch {PROVEN_ON}, on CPU, it fails before this change and passes after it."
    else:
        source = f"torch {release}" if release else "this source"
        result = f"No result is recorded for {source}: run it before and after this change."
    return (
        f"Test plan: python {test.path}\n{result}\n"
        f"The test has its own file so that it runs without a checkout. It belongs in\n{test.suite}"
    )


def _render(change: Change, folder: Path) -> str:
    """A unified diff for ``patch -p1`` in ``folder``."""
    parts, test = [], change.regression
    for path, edits in change.edits.items():
        file = folder / path
        try:
            before = file.read_text(encoding="utf-8")
            after = _edited(before, edits, file)
        except (OSError, SyntaxError, UnicodeError, SourceDiffers) as error:
            raise CannotRun(
                f"{file} is too different from the source that this diff was written for: {error}. "
                f"Print the diff with torch {PROVEN_ON} installed, and carry it over by hand."
            ) from error
        parts.append(_unified(before, after, f"a/{path}", f"b/{path}"))
    parts.append(_unified("", test.source, "/dev/null", f"b/{test.path}"))
    return "".join(parts)


def _edited(source: str, edits: tuple[Edit, ...], file: Path) -> str:
    made = [edit.is_made(source) for edit in edits]
    if all(made):
        raise BadInput(f"{file} has this change already. To print the diff again, restore that file.")
    if any(made):
        raise SourceDiffers("it has a part of the change already")
    for edit in edits:
        source = edit.make(source)
    compile(source, file, "exec", dont_inherit=True)
    return source


def _unified(before: str, after: str, old_name: str, new_name: str) -> str:
    return "".join(difflib.unified_diff(before.splitlines(True), after.splitlines(True), old_name, new_name))
