"""Python source, written line by line."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

_INDENT = "    "
_STANDARD = ("contextlib", "faulthandler", "itertools", "os", "tempfile")


class Source:
    def __init__(self) -> None:
        self._imports: set[str] = set()
        self._lines: list[str] = []
        self._depth = 0

    def needs(self, *imports: str) -> None:
        self._imports.update(imports)

    def write(self, *lines: str) -> None:
        for line in lines:
            self._lines.append(_INDENT * self._depth + line if line else "")

    def comment(self, text: str) -> None:
        """At the end of the last line."""
        self._lines[-1] += f"  # {text}" if text else ""

    @contextlib.contextmanager
    def block(self, opening: str, wanted: bool = True) -> Iterator[None]:
        """What is written inside goes under ``opening``, or without ``wanted`` stands alone."""
        if wanted:
            self.write(f"{opening}:")
        self._depth += wanted
        yield
        self._depth -= wanted

    @contextlib.contextmanager
    def definition(self, opening: str) -> Iterator[None]:
        self.write(*[""] * (1 if self._depth else 2))
        with self.block(opening):
            yield

    def text(self, docstring: str) -> str:
        standard = [f"import {name}" for name in _STANDARD if f"import {name}" in self._imports]
        others = sorted(self._imports.difference(standard), key=lambda line: (line.startswith("from"), line))
        return "\n".join([f'"""{docstring}"""', "", *standard, "", *others, "", *self._lines, ""])


def keywords(options: Mapping[str, object]) -> list[str]:
    return [f"{name}={value!r}".replace("'", '"') for name, value in options.items()]


def call(function: str, *arguments: str) -> str:
    return f"{function}({', '.join(filter(None, arguments))})"
