"""Decides which rank to blame, for forked ranks and a user's job alike, and words the forked ranks' failures.

When one rank fails, its peers soon fail too, and often report it sooner. So the kind of a failure counts before its
time. ``check/failures`` goes on from the rank to the line and the catalogue's bug.
"""

from __future__ import annotations

import re
import signal
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from ..core.outcome import PEER_LOST, Ending, Failure
from .group import RankReport
from .inside.job import Raised
from .stacks import RankStack

# A peer can raise before the news of a death has come through the server.
_DEATH_NOTICE_SECONDS = 0.1
# gloo aborts the rank that receives more bytes than its own collective expects.
_WRONG_SIZE = re.compile(r"preamble\.length <= \S*nbytes|distributed collective mismatch")


class RankFailureKind(IntEnum):
    """How a rank failed, from the likeliest cause of a job's end to a mere consequence."""

    ON_ITS_OWN = auto()
    SKIPPED = auto()  # pytest's skip must not hide another rank's failure
    GAVE_UP = auto()  # its wait for a peer timed out
    VANISHED = auto()  # under a launcher that kills the peers of a rank that fails
    LOST_A_PEER = auto()


@dataclass(frozen=True)
class FailedRank:
    rank: int
    reason: RankFailureKind
    time: float

    @classmethod
    def by_error(cls, rank: int, kind: str, message: str, time: float, timed_out: bool = False) -> FailedRank:
        if kind in ("pytest.Skipped", "pytest.XFailed"):
            return cls(rank, RankFailureKind.SKIPPED, time)
        if PEER_LOST.search(message):
            return cls(rank, RankFailureKind.LOST_A_PEER, time)
        return cls(rank, RankFailureKind.GAVE_UP if timed_out else RankFailureKind.ON_ITS_OWN, time)


def cause_first(failed_ranks: Iterable[FailedRank]) -> list[FailedRank]:
    return sorted(failed_ranks, key=lambda failed_rank: (failed_rank.reason, failed_rank.time))


def in_the_minority(collectives: Mapping[int, str]) -> list[int]:
    """Given what each rank waits in: those in the rarest collective, which are the likeliest to have strayed."""
    votes = Counter(collectives.values())
    return [rank for rank, collective in collectives.items() if votes[collective] == min(votes.values())]


def blame(reports: Sequence[RankReport], timeout: float) -> tuple[Failure, ...]:
    """Every rank that did not return, or that others waited for in vain, with the cause first."""
    ended = {report.rank: report for report in reports if _ended_badly(report)}
    running = [report for report in reports if report.result is None and report.rank not in ended]
    if ended:
        crashes = [_crash(ended[failed_rank.rank]) for failed_rank in cause_first(map(_failed_rank, ended.values()))]
        return (*crashes, *map(_waiting, running))
    return _hang(reports, running, timeout) if running else ()


def _ended_badly(report: RankReport) -> bool:
    died = report.result is None and (report.exit_code is not None or report.server_died)
    return died or isinstance(report.result, Raised)


def _failed_rank(report: RankReport) -> FailedRank:
    if isinstance(report.result, Raised):
        return FailedRank.by_error(report.rank, report.result.type, report.result.message, report.result.time)
    return FailedRank(report.rank, RankFailureKind.ON_ITS_OWN, report.exit_time - _DEATH_NOTICE_SECONDS)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _crash(report: RankReport) -> Failure:
    if isinstance(report.result, Raised):
        return Failure(report.rank, Ending.RAISED, report.result.type, report.result.message, report.result.traceback)
    if report.exit_code is None:
        return Failure(report.rank, Ending.DIED, "ServerDied", "the fork server died, and this rank with it")
    stack = RankStack.parse(report.stack)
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
    stack = RankStack.parse(report.stack)
    if report.stopped_by:
        return f"was stopped by {_signal_name(report.stopped_by)}{stack.place}"
    if stack.collective:
        return f"waits in {stack.collective}{stack.place}"
    begun = "" if report.collectives is None else f", having begun {report.collectives} collectives"
    return f"is still running{stack.place}{begun}"


def _waiting(report: RankReport) -> Failure:
    return Failure(report.rank, Ending.WAITING, "Waiting", _doing(report), str(RankStack.parse(report.stack)))


def _furthest_behind(reports: Sequence[RankReport]) -> list[RankReport]:
    fewest = min((report.collectives or 0 for report in reports), default=0)
    return [report for report in reports if (report.collectives or 0) == fewest]


def _hang(reports: Sequence[RankReport], running: Sequence[RankReport], timeout: float) -> tuple[Failure, ...]:
    collectives = {report.rank: RankStack.parse(report.stack).collective for report in running}
    stopped = [report for report in running if report.stopped_by]
    busy = _furthest_behind([report for report in running if not collectives[report.rank]])
    returned = [report for report in reports if report.result is not None]
    minority = in_the_minority(collectives)
    odd_ones = [report for report in running if report.rank in minority]
    culprits = stopped or busy or returned or odd_ones

    cause = "" if stopped else "deadlock: " if running[0].deadlocked else f"no end after {timeout:g} s: "
    if not stopped and not busy and (returned or len(set(collectives.values())) > 1):
        cause += "mismatched collectives: "
    others = [report for report in running if report not in culprits]

    def stuck(report: RankReport) -> Failure:
        peer = next((other for other in (*others, *culprits) if _doing(other) != _doing(report)), None)
        meanwhile = f", while rank {peer.rank} {_doing(peer)}" if peer else ""
        message = f"{cause}rank {report.rank} {_doing(report)}{meanwhile}"
        return Failure(report.rank, Ending.STUCK, "Hang", message, str(RankStack.parse(report.stack)))

    return (*map(stuck, culprits), *map(_waiting, others))
