"""``ddp-repro export``."""

from __future__ import annotations

import argparse

from ..matrix.choices import one_cell
from ..matrix.export.script import script
from .arguments import add_only_option


def configure(parser: argparse.ArgumentParser) -> None:
    add_only_option(parser, "the cell's settings; other axes take their defaults")


def run(options: argparse.Namespace) -> int:
    print(script(one_cell(options.only)), end="", flush=True)
    return 0
