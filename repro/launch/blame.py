"""Decides, from the ranks' reports, which rank failed first and why."""

from __future__ import annotations

import re
import signal
from collections import Counter
from collections.abc import Sequence

from ..outcome import PEER_LOST, Ending, Failure
from .group import RankReport
from .inside.job import Raised
from .stacks import Stack

# A peer can raise before the news of a death has come through the server.
_DEATH_NOTICE_SECONDS = 0.1
# gloo aborts the rank that receives more bytes than its own collective expects.
_WRONG_SIZE = re.compile(r"preamble\.length <= \S*nbytes|distributed collective mismatch")


def blame(reports: Sequence[RankReport], timeout: float) -> tuple[Failure, ...]:
    """Every rank that did not return, or that others waited for in vain, with the cause first."""
    ended = sorted(filter(_ended_badly, reports), key=_precedence)
    running = [report for report in reports if report.result is None and not _ended_badly(report)]
    if ended:
        return (*map(_crash, ended), *map(_waiting, running))
    return _hang(reports, running, timeout) if running else ()


def _ended_badly(report: RankReport) -> bool:
    died = report.result is None and (report.exit_code is not None or report.server_died)
    return died or isinstance(report.result, Raised)


def _precedence(report: RankReport) -> tuple[int, float]:
    if not isinstance(report.result, Raised):
        return 0, report.exit_time - _DEATH_NOTICE_SECONDS
    if report.result.type in ("pytest.Skipped", "pytest.XFailed"):  # these must not hide another rank's failure
        return 1, report.result.time
    return 2 if PEER_LOST.search(report.result.message) else 0, report.result.time


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _crash(report: RankReport) -> Failure:
    if isinstance(report.result, Raised):
        return Failure(report.rank, Ending.RAISED, report.result.type, report.result.message, report.result.traceback)
    if report.exit_code is None:
        return Failure(report.rank, Ending.DIED, "ServerDied", "the fork server died, and this rank with it")
    stack = Stack.parse(report.stack)
    if report.exit_code >= 0:
        kind, message = "Exit", f"exited with status {report.exit_code} before it returned a result"
    else:
        kind = _signal_name(-report.exit_code)
        message = f"killed by {kind}{stack.place}"
    if report.exit_code == -signal.SIGKILL:
        message += ", perhaps for lack of memory"
    if _WRONG_SIZE.search(report.stderr):
        message += f": mismatched collectives, its {stack.collective or 'collective'} has another size on a peer"
    last_words = "\n".join(report.stderr.strip().splitlines()[-5:])[-1000:]
    return Failure(report.rank, Ending.DIED, kind, f"{message}\n{last_words}".strip(), str(stack))


def _doing(report: RankReport) -> str:
    if report.result is not None:
        return "has returned"
    stack = Stack.parse(report.stack)
    if report.stopped_by:
        return f"was stopped by {_signal_name(report.stopped_by)}{stack.place}"
    return f"waits in {stack.collective}{stack.place}" if stack.collective else f"is still running{stack.place}"


def _waiting(report: RankReport) -> Failure:
    return Failure(report.rank, Ending.WAITING, "Waiting", _doing(report), str(Stack.parse(report.stack)))


def _hang(reports: Sequence[RankReport], running: Sequence[RankReport], timeout: float) -> tuple[Failure, ...]:
    collectives = {report.rank: Stack.parse(report.stack).collective for report in running}
    votes = Counter(collectives.values())
    stopped = [report for report in running if report.stopped_by]
    busy = [report for report in running if not collectives[report.rank]]
    returned = [report for report in reports if report.result is not None]
    odd_ones = [report for report in running if votes[collectives[report.rank]] == min(votes.values())]
    culprits = stopped or busy or returned or odd_ones

    cause = "" if stopped else f"no end after {timeout:g} s: "
    if not stopped and not busy and (returned or len(votes) > 1):
        cause += "mismatched collectives: "
    others = [report for report in running if report not in culprits]

    def stuck(report: RankReport) -> Failure:
        peer = next((other for other in (*others, *culprits) if _doing(other) != _doing(report)), None)
        meanwhile = f", while rank {peer.rank} {_doing(peer)}" if peer else ""
        message = f"{cause}rank {report.rank} {_doing(report)}{meanwhile}"
        return Failure(report.rank, Ending.STUCK, "Hang", message, str(Stack.parse(report.stack)))

    return (*map(stuck, culprits), *map(_waiting, others))
