"""``ddp-repro merge``."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..matrix.shards import merge
from ..report.terminal import matrix_report
from .console import show
from .results import add_output_options, exit_status, read_results, write_results


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="SHARD.json", help="the results of every shard")
    add_output_options(parser)


def run(options: argparse.Namespace) -> int:
    results = merge({str(path): read_results(path) for path in options.files})
    write_results(results, options.json, options.html)
    show(matrix_report(results))
    return exit_status(results)
