"""The files that commands write."""

from __future__ import annotations

import argparse
import functools
import json
import os
import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.errors import CannotRun

FORMAT = 1


class CannotWrite(CannotRun):
    """An output could not be written, most often because its disk is full."""


def output_file(text: str) -> Path:
    """The argparse type of every output, by which ``overwriting`` finds it. Refuses now, and not after a long run."""
    path = Path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is a folder; name a file in it")
    folder = Path(os.path.realpath(path)).parent if path.is_symlink() and not path.exists() else path.parent
    if not folder.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {folder} does not exist; create it first")
    if not os.access(path if path.exists() else folder, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text} is not writable; choose another file")
    return path


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write the result as JSON")


def is_stream(path: Path) -> bool:
    """Such as /dev/stdout or a pipe, which can be written only once."""
    return str(path).startswith(("/dev/std", "/dev/fd/")) or (path.exists() and not path.is_file())


def write_text(path: Path, text: str) -> None:
    """If that fails, the error names a spare copy, because the text may be all that is left of a long run."""
    try:
        _write(path, text)
    except BrokenPipeError:  # the reader has seen enough
        raise
    except OSError as error:
        earlier = " The earlier file is unchanged." if not is_stream(path) and path.exists() else ""
        raise CannotWrite(f"cannot write {path}: {error.strerror}.{earlier} {_keep_a_copy(path, text)}") from error


def _keep_a_copy(path: Path, text: str) -> str:
    """Returns the next step for the user."""
    try:
        spare = _spare_file(path)
        _write(spare, text)
    except OSError:
        return "No copy could be kept in the temporary folder either. Free some space or name another file, and retry."
    return f"The result is in {spare} instead. Free some space or choose another disk, and copy it there."


@functools.cache  # a run that saves as it goes keeps one copy, and not one for each save
def _spare_file(path: Path) -> Path:
    return Path(tempfile.mkdtemp(prefix="ddp-repro-unsaved-"), path.name)


def _write(path: Path, text: str) -> None:
    """Replace the file whole, so that a failed write never costs the old one."""
    if is_stream(path):
        # /dev/stdout may lead to a job's log, which opening it with "w" would empty.
        with path.open("a", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(text)
        return
    path = path.resolve()
    # Not the process id: nodes that share a folder may have the same one, and would write into each other's draft.
    draft = path.with_name(f".ddp-repro-{uuid.uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path | None, fields: Mapping[str, object]) -> None:
    """Write ``fields`` after ``"format"``, if a file was asked for. JSON has no infinity, so that becomes null."""
    assert "kind" in fields, "a reader tells the documents apart by their kind"
    if path is not None:
        strict = json.loads(json.dumps({"format": FORMAT, **fields}), parse_constant=lambda _: None)
        write_text(path, json.dumps(strict, indent=1) + "\n")


def write_json_and_page(document: dict[str, Any], json_file: Path | None, html_file: Path | None) -> None:
    try:
        write_json(json_file, document)
    finally:  # the page may be on a disk that has room
        if html_file:
            from ..report.html import page

            write_text(html_file, page(document))
