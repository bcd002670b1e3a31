"""Reads a YAML file that a person typed, as nodes that know their line. Nothing is constructed or expanded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import yaml
from bs4 import UnicodeDammit

from ..core.errors import BadInput

# Each is far beyond a file that a person types, and still read within seconds.
MOST_BYTES = 256 * 1024
MOST_NODES = 100_000  # with every alias expanded
MOST_DEPTH = 20  # a suite needs 5, and PyYAML recurses once for each

Entry = tuple[yaml.Node, yaml.Node]  # a key and its value


def _advice(problem: str) -> str:
    if "'\\t'" in problem:
        return "Indent with spaces, not tabs."
    if "'`'" in problem:
        return "Remove the backticks that were pasted with it from Markdown."
    return "Check the indents and brackets."


class YamlFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = self._text()
        try:
            self._check_size(text)
            self.root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            line = mark.line + 1 if mark else 1
            since = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
            advice = _advice(str(error.problem))
            raise BadInput(f"{path}:{line}: not valid YAML: {error.problem}{since}. {advice}") from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise BadInput(f"{path}:{line}: not valid YAML: {error.reason}. Save the file as UTF-8 text.") from None

    def error(self, node: yaml.Node | yaml.Event, message: object) -> BadInput:
        return BadInput(f"{self.path}:{node.start_mark.line + 1 if node.start_mark else 1}: {message}")

    def _text(self) -> str:
        try:
            with self.path.open("rb") as file:
                data = file.read(MOST_BYTES + 1)
        except OSError as error:
            raise BadInput(f"cannot read {self.path}: {error.strerror}. Give --matrix a YAML file.") from None
        if len(data) > MOST_BYTES:
            raise BadInput(f"{self.path} is larger than the limit of {MOST_BYTES // 1024} KiB. Split its suites.")
        # Not a statistical guess: on so short a text, that misreads even valid UTF-8.
        text = UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
        # Pasting from a web page brings no-break spaces, which YAML would take for letters.
        return text.replace("\xa0", " ").replace("\u200b", "").rstrip("\x1a")

    def _check_size(self, text: str) -> None:
        """Counts as if the aliases were expanded, in one pass over the events."""
        total = 0
        sizes: dict[str | None, int] = {}
        opened: list[tuple[str | None, int]] = []
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.AliasEvent):
                if any(anchor == event.anchor for anchor, _ in opened):
                    raise self.error(event, f"the alias *{event.anchor} contains itself. Remove it.")
                total += sizes.get(event.anchor, 1)
            elif isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, total))
                total += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = opened.pop()
                sizes[anchor] = total - before
            elif isinstance(event, yaml.ScalarEvent):
                total += 1
            if total > MOST_NODES:
                raise self.error(event, f"aliases expand beyond the limit of {MOST_NODES} values. Use fewer.")
            if len(opened) > MOST_DEPTH:
                raise self.error(event, f"nested deeper than the limit of {MOST_DEPTH}. A suite needs 5 levels.")

    def mapping(self, node: yaml.Node, what: str, name: Callable[[str], str], depth: int = 0) -> dict[str, Entry]:
        """The entries, by what ``name`` makes of the key. A repeated key is an error.

        A ``<<`` merges even in quotes, and the first of two wins. Saved files rely on both, and PyYAML does neither.
        """
        if not isinstance(node, yaml.MappingNode):
            raise self.error(node, f"{what} must be a mapping, one 'key: value' a line.")
        if depth > MOST_DEPTH:
            raise self.error(node, f"merges are nested deeper than the limit of {MOST_DEPTH}.")
        own: dict[str, Entry] = {}
        merged: dict[str, Entry] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(key, f"a key of {what} must be a plain name.")
            if key.value == "<<":
                for source in self.items(value):
                    merged = {**self.mapping(source, "what << merges", name, depth + 1), **merged}
                continue
            try:
                known = name(key.value)
            except BadInput as error:
                raise self.error(key, error) from None
            if known in own:
                first = own[known][0].start_mark.line + 1
                raise self.error(key, f"duplicate key {key.value!r}, first on line {first}. Keep one of them.")
            own[known] = key, value
        return {**merged, **own}

    @staticmethod
    def items(node: yaml.Node) -> Iterator[yaml.Node]:
        """A list's items. Anything else is a list of one."""
        return iter(node.value if isinstance(node, yaml.SequenceNode) else [node])
