"""``ddp-repro report``."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from rich.text import Text

from ..core.errors import BadInput
from ..report import hunt
from ..report.document import from_document
from ..report.html import page
from ..report.terminal import matrix_report
from .console import show
from .files import output_file, write_text
from .results import MALFORMED, malformed, read_document


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", type=Path, metavar="RESULTS.json", help="the --json of matrix or hunt; with --html, of a check too"
    )
    parser.add_argument("--html", type=output_file, metavar="FILE", help="write one HTML page, and print nothing")


def _for_the_terminal(document: dict[str, Any]) -> Text:
    if document.get("kind") == "hunt":
        return hunt.text(hunt.from_document(document))
    return matrix_report(from_document(document))


def run(options: argparse.Namespace) -> int:
    document = read_document(options.results)
    if not options.html and "findings" in document:
        raise BadInput(f"{options.results} is the result of a check, which is shown only as a page. Add --html FILE.")
    try:
        report = page(document) if options.html else _for_the_terminal(document)
    except MALFORMED as error:
        raise malformed(options.results, error, "hunt" if document.get("kind") == "hunt" else "matrix") from None
    if isinstance(report, str):
        write_text(options.html, report)
    else:
        show(report)
    return 0
