"""A user's git repository, which is only ever read, and our own clone of it."""

from __future__ import annotations

import datetime
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import BadInput, CannotRun

# A hook, or git bisect run, sets these to the user's repository. Our clone must not follow them there.
_ELSEWHERE = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_PREFIX")


class GitFailed(CannotRun):
    pass


def detached(variables: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in _ELSEWHERE}


@dataclass(frozen=True)
class Repository:
    """``path`` may be a folder inside the working tree."""

    path: Path

    @classmethod
    def checked(cls, path: Path) -> Repository:
        repository = cls(path.expanduser().absolute())
        try:
            repository._git("rev-parse", "--git-dir")
        except GitFailed as error:
            raise BadInput(f"--repo {path} is not a git repository. Give the folder of a checkout. {error}") from None
        return repository

    @property
    def prefix(self) -> str:
        return self._git("rev-parse", "--show-prefix")

    def commit(self, name: str, flag: str) -> str:
        """The full hash."""
        try:
            return self._git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
        except GitFailed:
            raise BadInput(f"{flag} {name} is no commit of {self.path}. Give a hash, a tag or a branch.") from None

    def describe(self, commit: str) -> tuple[datetime.date, str]:
        date, _, subject = self._git("log", "-1", "--no-show-signature", "--format=%cs %s", commit).partition(" ")
        return datetime.date.fromisoformat(date), subject

    def parents(self, commit: str) -> list[str]:
        return self._git("rev-parse", f"{commit}^@").split()

    def fork(self, one: str, other: str) -> str | None:
        """Their newest common ancestor, which may be one of them."""
        try:
            return self._git("merge-base", one, other)
        except GitFailed:
            return None

    def line(self, older: str, newer: str) -> list[str]:
        """From an ancestor to its descendant, each a parent of the next. First parents are preferred."""
        parents = {}
        for entry in self._git("rev-list", "--parents", "--ancestry-path", f"{older}..{newer}").splitlines():
            commit, *its_parents = entry.split()
            parents[commit] = its_parents
        line = [newer]
        while line[-1] != older:
            line.append(next(parent for parent in parents[line[-1]] if parent in parents or parent == older))
        return line[::-1]

    def added(self, commit: str, since: list[str]) -> list[str]:
        """The commits that ``commit`` has and none of ``since`` has, the oldest first."""
        return self._git("rev-list", "--topo-order", "--reverse", commit, "--not", *since, "--").split()

    def has(self, commit: str, path: str) -> bool:
        return bool(self._git("ls-tree", "--full-tree", "--name-only", commit, "--", path))

    def clone(self, folder: Path) -> Repository:
        """It borrows the objects, so it takes no time, and has commits that no branch holds."""
        source = self.path / self._git("rev-parse", "--git-common-dir")
        self._git("clone", "--quiet", "--shared", "--no-checkout", "--", str(source), str(folder))
        return Repository(folder)

    def switch_to(self, commit: str, keep_products: bool) -> None:
        """For a clone only. Bytecode always goes: it looks fresh to Python if its source changed within the second."""
        self._git("checkout", "--quiet", "--force", "--detach", commit)
        self._git("clean", "-xdfq", *(["--", "*.pyc"] if keep_products else []))

    def _git(self, *arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-c", f"core.hooksPath={os.devnull}", "-C", str(self.path), *arguments]
        try:
            done = subprocess.run(
                command, env=detached(dict(os.environ)), stdin=subprocess.DEVNULL, capture_output=True
            )
        except FileNotFoundError:
            raise CannotRun("--repo needs git, which is not on PATH. Install it.") from None
        if done.returncode:
            raise GitFailed(f"git {arguments[0]} says: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout.decode(errors="replace").rstrip("\n")
