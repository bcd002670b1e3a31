"""Plain text for the terminal."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence

WIDTH = 80
# Control characters, the marks that reorder text, and the surrogates that stand for undecodable bytes.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a user's run, with anything that a terminal would obey spelt out."""
    return _CONTROL.sub(lambda found: found.group().encode("unicode_escape").decode(), text)


def wrap(text: str, first: str = "", width: int = WIDTH) -> str:
    """``text`` after the prefix ``first``, with later lines indented to match. Links and paths stay whole."""
    return textwrap.fill(
        " ".join(printable(text).split()),
        width,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_long_words=False,
        break_on_hyphens=False,
    )


def labelled(rows: Iterable[tuple[str, str]], width: int = WIDTH) -> str:
    """Indented lines of a label and its text. Rows without text are left out."""
    kept = [(label, text) for label, text in rows if text]
    column = max((len(label) for label, _ in kept), default=0) + 2
    return "\n".join(wrap(text, f"  {label:<{column}}", width) for label, text in kept)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[:most] + "..."


def some(names: Sequence[str], most: int = 2) -> str:
    """``a, b and 2 more``."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
