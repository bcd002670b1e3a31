"""Our own lines, and where they go in a file whose text we do not keep."""

from __future__ import annotations

import ast
import functools
import textwrap
from dataclasses import dataclass


class SourceDiffers(Exception):
    """The place of an edit is missing from the file, or is there more than once."""


@dataclass(frozen=True)
class Place:
    """The one statement that begins with ``start``, in a function such as ``Class.method``, or in a class."""

    scope: str
    start: str

    def find(self, source: str) -> ast.stmt:
        lines = source.split("\n")
        found = []
        for node in ast.walk(_definition(source, self.scope)):
            if isinstance(node, ast.stmt) and lines[node.lineno - 1].lstrip().startswith(self.start):
                found.append(node)
        if len(found) != 1:
            raise SourceDiffers(f"{self.scope} has {len(found)} statements that begin `{self.start}`, and not one")
        return found[0]


@functools.lru_cache(maxsize=2)  # each edit of a change looks at the same file
def _parse(source: str) -> ast.Module:
    return ast.parse(source)


def _definition(source: str, scope: str) -> ast.ClassDef | ast.FunctionDef:
    outer, _, name = scope.rpartition(".")
    for child in (_definition(source, outer) if outer else _parse(source)).body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef) and child.name == name:
            return child
    raise SourceDiffers(f"it has no {scope}")


@dataclass(frozen=True)
class Edit:
    """Adds ``text`` at a statement. Each subclass says how."""

    place: Place
    text: str

    def is_made(self, source: str) -> bool:
        """Whether the scope has our code already, however it is wrapped or commented."""
        scope = _definition(source, self.place.scope)
        lines = source.split("\n")[scope.lineno - 1 : scope.end_lineno]
        return _code_of(self.text) in _code_of("\n".join(lines))

    def make(self, source: str) -> str:
        lines = source.split("\n")
        statement = self.place.find(source)
        first, end = self.span(statement, source)
        ours = textwrap.indent(textwrap.dedent(self.text).removeprefix("\n"), " " * statement.col_offset)
        lines[first:end] = self.combine(lines[first:end], ours.rstrip(" ").splitlines())
        return "\n".join(lines)

    def span(self, statement: ast.stmt, source: str) -> tuple[int, int]:
        return statement.lineno - 1, statement.end_lineno or statement.lineno

    def combine(self, theirs: list[str], ours: list[str]) -> list[str]:
        raise NotImplementedError


def _code_of(text: str) -> str:
    words = []
    for line in text.splitlines():
        words += line.partition("#")[0].split()
    return "".join(words)


class Before(Edit):
    def span(self, statement: ast.stmt, source: str) -> tuple[int, int]:
        """The comments and decorators above a statement belong to it."""
        first, end = super().span(statement, source)
        lines = source.split("\n")
        while lines[first - 1].lstrip().startswith(("#", "@")):
            first -= 1
        return first, end

    def combine(self, theirs: list[str], ours: list[str]) -> list[str]:
        return ours + theirs


class After(Edit):
    def combine(self, theirs: list[str], ours: list[str]) -> list[str]:
        return theirs + ours


@dataclass(frozen=True)
class Under(Edit):
    """Indents the statement under ``text``, and those that follow up to the one that begins with ``last``."""

    last: str = ""

    def span(self, statement: ast.stmt, source: str) -> tuple[int, int]:
        last = Place(self.place.scope, self.last).find(source) if self.last else statement
        if last.lineno < statement.lineno or last.col_offset != statement.col_offset:
            raise SourceDiffers(f"in {self.place.scope}, `{self.last}` does not follow `{self.place.start}`")
        return statement.lineno - 1, last.end_lineno or last.lineno

    def combine(self, theirs: list[str], ours: list[str]) -> list[str]:
        return ours + textwrap.indent("\n".join(theirs), "    ").split("\n")


@dataclass(frozen=True)
class Reword(Edit):
    """Puts ``text`` in the place of ``old`` within the statement. Its further lines get the statement's indent."""

    old: str

    def make(self, source: str) -> str:
        lines = source.split("\n")
        statement = self.place.find(source)
        first, end = self.span(statement, source)
        theirs = "\n".join(lines[first:end])
        if theirs.count(self.old) != 1:
            raise SourceDiffers(f"in {self.place.scope}, `{self.place.start}` does not hold `{self.old}` once")
        lines[first:end] = [theirs.replace(self.old, self.text.replace("\n", "\n" + " " * statement.col_offset))]
        return "\n".join(lines)
