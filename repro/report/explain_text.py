"""An explanation, for the terminal and as JSON."""

from __future__ import annotations

from typing import Any

from .. import catalogue
from ..catalogue import Bug
from ..core.text import labelled, shortened, wrap
from ..explain import Explanation
from ..explain.errors import Logged

_LONGEST = 300  # enough of an error to find it in the log
_MOST_ALTERNATIVES = 2  # that are spelt out: a bare timeout fits ten bugs
_CUT_OFF = (
    "This gzip file is cut off or damaged, so only its readable part was searched. "
    "If you can, copy the whole log and explain that."
)


def _quote(error: Logged) -> str:
    who = "" if error.rank is None else f"rank {error.rank}: "
    return who + shortened(error.headline, _LONGEST)


def _alternative(bug: Bug) -> str:
    return wrap(f"{bug.id}: {bug.title}", "or: ") + "\n" + labelled([("when", bug.trigger), ("fix", bug.advice)])


def _named_peers(found: Explanation) -> list[int]:
    return [rank for rank in found.peers if rank is not None]


def _bug(bug: Bug) -> str:
    patch = f"ddp-repro fix {bug.id} -- LAUNCH COMMAND" if bug.fix else ""
    rows = [("cause", bug.cause), ("when", bug.trigger), ("fix", bug.advice), ("or run", patch)]
    if bug.fix and bug.fix.setting:
        rows.append(("", f"That is a workaround: it sets {bug.fix.setting}."))
    return wrap(f"{bug.id}: {bug.title}") + "\n" + labelled([*rows, ("see", " ".join(bug.links[:1]))])


def render(found: Explanation) -> str:
    if found.cut_off:
        return f"{wrap(_CUT_OFF)}\n\n{_answer(found)}"
    return _answer(found)


def _answer(found: Explanation) -> str:
    first, rows = found.first, []
    if first:
        rows = [("first failure", _quote(first)), ("at", first.location or "")]
        rows.append(("it shows", shortened(found.detail, _LONGEST)))
    if found.earlier:
        rows.append(("before it", f"{_quote(found.earlier)} (unknown; if it was not handled, start there)"))
    if found.later:
        rows.append(("after it", f"{_quote(found.later)} (if the log is not in order of time, start there)"))
    if found.peers:
        who = ", ".join(map(str, _named_peers(found)))
        rows.append(("consequence", f"{f'rank {who}' if who else 'another rank'} only lost its connection or waited"))
    if found.bugs:
        others = map(_alternative, found.bugs[1 : 1 + _MOST_ALTERNATIVES])
        rest = ", ".join(bug.id for bug in found.bugs[1 + _MOST_ALTERNATIVES :])
        parts = [_bug(found.bugs[0]), labelled(rows), *others, rest and wrap(rest, "less likely: ")]
        return "\n\n".join(filter(None, parts))
    if first:
        head = "unknown error: it matches no bug in the catalogue"
    elif found.peers:
        head = "no known bug: the log shows only a lost connection. The rank that failed first is in another log."
    elif found.cut_off:
        head = "no known bug: the error may be in the part that is missing"
    else:
        head = "no known bug: found no error in this log"
    hint = "To watch the script itself: ddp-repro check -- LAUNCH COMMAND"
    return "\n".join(filter(None, [wrap(head), labelled(rows), hint]))


def document(found: Explanation) -> dict[str, Any]:
    first = found.first
    bug_ids = [bug.id for bug in found.bugs]
    return {
        "kind": "explain",
        "bugs": bug_ids,
        "workarounds": catalogue.workarounds(bug_ids),
        "first_failure": first and {"rank": first.rank, "error": first.headline, "location": first.location},
        "detail": found.detail or None,
        "peers": _named_peers(found),
        "cut_off": found.cut_off,
    }
