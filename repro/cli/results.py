"""Reads and writes results files, for the commands that share them."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ..core.errors import SKIP_STATUS, BadInput, CannotRun
from ..core.outcome import Expectation, Results, Verdict
from ..matrix.support import missing_package
from ..report.document import from_document, to_document
from .files import FORMAT, add_json_option, output_file, write_json_and_page

_Data = TypeVar("_Data")
MALFORMED = (KeyError, TypeError, ValueError, AttributeError)


def add_output_options(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)
    parser.add_argument("--html", type=output_file, metavar="FILE", help="write the report as one HTML page")


def read_document(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}. Give a file that --json wrote.") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON ({error}). Give a file that --json wrote.") from None
    if not isinstance(document, dict) or not isinstance(document.get("format"), int):
        raise BadInput(f"{path} has no 'format' field, so ddp-repro did not write it. Give a file that --json wrote.")
    if document["format"] != FORMAT:
        raise BadInput(f"{path} has format {document['format']}, and this release reads {FORMAT}. Upgrade ddp-repro.")
    return document


def malformed(path: Path, error: Exception, command: str = "matrix") -> BadInput:
    problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    return BadInput(f"{path} is not a results file of this kind: {problem}. Write one with ddp-repro {command} --json.")


def read_as(path: Path, build: Callable[[dict[str, Any]], _Data], command: str) -> _Data:
    document = read_document(path)
    try:
        return build(document)
    except MALFORMED as error:
        raise malformed(path, error, command) from None


def read_results(path: Path) -> Results:
    return read_as(path, from_document, "matrix")


def write_results(results: Results, json_file: Path | None, html_file: Path | None) -> None:
    write_json_and_page(to_document(results), json_file, html_file)


def exit_status(results: Results) -> int:
    if not all(outcome.as_expected for outcome in results.outcomes):
        return 1
    if results.expect is Expectation.MATCH:
        return 0 if any(outcome.attempt.verdict is Verdict.MATCH for outcome in results.outcomes) else SKIP_STATUS
    # Cells that the frameworks cannot express are an answer. Nothing but a missing package is not.
    lacking = all(missing_package(outcome.cell, results.environment) for outcome in results.outcomes)
    return CannotRun.exit_status if lacking else 0
