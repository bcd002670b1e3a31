"""Refuses a command line whose outputs would overwrite anything but an earlier result of the same kind.

The command line calls this once, between parsing and running, so no command has to. It goes by the parser: an argument
whose type is ``output_file`` is an output, and any other whose value is a ``Path`` is an input.
"""

from __future__ import annotations

import argparse
import contextlib
import errno
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import BadInput
from .files import is_stream, output_file
from .signatures import HEAD_BYTES, Signature, signature

_FORMS = {"json": "a JSON result", "html": "an HTML page"}


@dataclass(frozen=True)
class _Argument:
    """``name`` is its name in the options, and ``label`` is how the user knows it."""

    name: str
    label: str
    path: Path


def refuse_overwrites(parser: argparse.ArgumentParser, options: argparse.Namespace, kind: str | None) -> None:
    """``kind`` is that of the command's result, or ``None`` if it has the kind of the results that it reads."""
    outputs, inputs = _outputs_and_inputs(parser, options)
    commands = [*getattr(options, "command", ()), "-c", getattr(options, "then", None) or ""]
    for index, output in enumerate(outputs):
        if os.path.exists(output.path) and not os.path.isfile(output.path):
            continue  # a terminal, a pipe or /dev/null holds nothing to lose
        problem = _input_lost(output, inputs, commands) or _output_lost(output, outputs[:index])
        if problem:
            raise BadInput(f"{output.label} {output.path} {problem}. Give {output.label} another file.")
    for output in outputs:
        if problem := _content_lost(output, kind or _kind_read(inputs)):
            raise BadInput(
                f"{output.label} {output.path} would overwrite {problem}. "
                f"Give {output.label} another file, or delete this one first."
            )


def _outputs_and_inputs(
    parser: argparse.ArgumentParser, options: argparse.Namespace
) -> tuple[list[_Argument], list[_Argument]]:
    outputs: list[_Argument] = []
    inputs: list[_Argument] = []
    for action in parser._actions:  # argparse has no public list of a parser's arguments
        label = action.option_strings[-1] if action.option_strings else "the input"
        value = getattr(options, action.dest, None)
        for path in value if isinstance(value, list) else [value]:
            if isinstance(path, Path):
                (outputs if action.type is output_file else inputs).append(_Argument(action.dest, label, path))
    return outputs, inputs


def _input_lost(output: _Argument, inputs: Sequence[_Argument], command: Sequence[str]) -> str:
    for source in inputs:
        continues_it = (source.name, output.name) == ("resume", "json")
        if not continues_it and _same_file(output.path, source.path):
            return f"would overwrite {source.label} {source.path}, which this command reads"
    with contextlib.suppress(OSError):  # no such file yet, or standard input is closed
        if os.path.samestat(output.path.stat(), os.fstat(0)):
            return "would overwrite the file that standard input comes from"
    for word in _possible_paths(command):
        if _same_file(output.path, word):
            return f"would overwrite {word}, which the launch command names"
    return ""


def _output_lost(output: _Argument, others: Sequence[_Argument]) -> str:
    for other in others:
        if _same_file(output.path, other.path) and not (is_stream(output.path) and is_stream(other.path)):
            return f"is the same file as {other.label} {other.path}, so one would overwrite the other"
    return ""


def _content_lost(output: _Argument, kind: str | None) -> str:
    try:
        head = _head(output.path)
    except OSError as error:
        return f"a file that cannot be read ({error.strerror}), and so may not be a result of ddp-repro"
    if not head:
        return ""
    found = signature(head)
    if not found:
        return "a file that is not a result of ddp-repro"
    if found != Signature(output.name, kind or found.kind):
        wanted = _FORMS.get(output.name, "a file") + (f" of kind {kind!r}" if kind else "")
        return f"{_FORMS[found.form]} of kind {found.kind!r} with {wanted}"
    return ""


def _kind_read(inputs: Sequence[_Argument]) -> str | None:
    for source in inputs:
        with contextlib.suppress(OSError):  # the command itself says why it cannot read its input
            if found := signature(_head(source.path)):
                return found.kind
    return None


def _head(path: Path) -> bytes:
    """Empty where there is no file. A stream is left alone, because what is read from it is gone."""
    try:
        if is_stream(path):
            return b""
        with path.open("rb") as file:
            return file.read(HEAD_BYTES)
    except OSError as error:
        # NFS says ESTALE if another node, which was given the same path, has just replaced the file with its result.
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return b""
        raise


def _same_file(one: Path, other: Path | str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:  # two spellings of a file that does not exist yet
        return os.path.realpath(one) == os.path.realpath(other)


def _possible_paths(command: Sequence[str]) -> Iterator[str]:
    """Each word, the words of a ``sh -c`` line, and the values of ``--config=FILE`` and ``config=FILE``."""
    words = list(command)
    for flag, line in itertools.pairwise(command):
        if re.fullmatch("-[a-z]*c", flag):
            shell = shlex.shlex(line, posix=True, punctuation_chars=True)
            shell.whitespace_split = True
            with contextlib.suppress(ValueError):  # an unclosed quote, so it is no shell line
                words += shell
    for word in words:
        yield word
        if "=" in word:
            yield word.partition("=")[2]
