"""Argument types that several commands share."""

from __future__ import annotations

import argparse
import contextlib
import math

from ..launch.devices import BACKENDS


def add_backend_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        choices=BACKENDS,
        default="auto",
        help="auto is nccl on your own stack if it has a GPU, and otherwise gloo with the GPUs hidden",
    )


def add_only_option(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--only", nargs="+", action="extend", default=[], metavar="AXIS=VALUE", help=purpose)


def seconds(text: str) -> float:
    return _duration(text, "seconds")


def minutes(text: str) -> float:
    return _duration(text, "minutes")


def _duration(text: str, unit: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of {unit} above 0")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
