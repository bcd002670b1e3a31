"""Tells a file that ddp-repro wrote from any other, by how it begins.

Only the beginning is read, because a mistyped path may be a checkpoint of many gigabytes.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

HEAD_BYTES = 1 << 20
# Many programs' files have a "kind" or a "format". Ours open with both, in this order: see files.write_json.
_JSON = re.compile(r'\s*\{\s*"format"\s*:\s*\d+\s*,\s*"kind"\s*:\s*"([\w-]{1,40})"')
# The opening of report/templates/base.html. A title alone could be that of someone's own page about ddp-repro.
_PAGE = re.compile(
    r'<!doctype html>\s*<html lang="en">\s*<head>\s*(?:<(?:meta|link) [^>]*>\s*)+'
    r"<title>ddp-repro: (suite(?= )|[\w-]+(?=</title>))"
)


@dataclass(frozen=True)
class Signature:
    """``form`` is ``json`` or ``html``, as the flag that writes it. ``kind`` is the JSON's field of that name."""

    form: str
    kind: str


def signature(head: bytes) -> Signature | None:
    """Of the file that begins with ``head``, or ``None`` if it is not ours."""
    text = head.decode("utf-8", "replace")
    if (found := _JSON.match(text)) and not _goes_on_after_the_json(text):
        return Signature("json", found[1])
    if (found := _PAGE.match(text)) and "Content-Security-Policy" in found[0]:
        return Signature("html", "matrix" if found[1] == "suite" else found[1])
    return None


def _goes_on_after_the_json(text: str) -> bool:
    """As a job's log does, if its first command had ``--json /dev/stdout``."""
    text = text.strip()
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):  # longer than the head, or cut short
        return False
    return end < len(text)
