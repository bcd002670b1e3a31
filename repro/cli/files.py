"""The files that commands write."""

from __future__ import annotations

import argparse
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path

FORMAT = 1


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
