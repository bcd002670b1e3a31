"""The exit status of ``matrix --expect match`` when it has no verdict.

``git bisect run`` reads 1 to 127, less 125, as "this commit is bad". So a mistyped flag would blame a commit.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence

from ..core.errors import SKIP_STATUS

ABORT_STATUS = 128  # the lowest that stops git bisect run


def is_gate(arguments: Sequence[str]) -> bool:
    """From the bare words, because they may not parse. A misspelt ``match`` counts."""
    words = " ".join(arguments).replace("--expect=", "--expect ").split()
    return words[:1] == ["matrix"] and "--expect" in words and "--expect catalogue" not in " ".join(words)


def verdict_or_abort(run: Callable[[], int]) -> int:
    try:
        status = run()
    except SystemExit as usage:  # argparse has said what is wrong, or printed the help
        return ABORT_STATUS if usage.code else 0
    except Exception:  # a fault of ours, for which Python would exit 1
        traceback.print_exc()
        return ABORT_STATUS
    return status if status in (0, 1, SKIP_STATUS) else max(status, ABORT_STATUS)
