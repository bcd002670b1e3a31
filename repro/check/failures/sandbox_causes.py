"""Whether the sandbox, and not the script, is why a job failed or stood still. In doubt it is the sandbox."""

from __future__ import annotations

import errno
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ... import catalogue
from ...core.events.process import Error
from ...core.events.sandbox import RefusedConnection
from ...core.text import shortened, some
from ...launch.disk import NO_ROOM
from ...launch.supervisor import Stop
from ..finding import Doubt
from ..probes.sandbox_hooks import PUT_CHECK_INSIDE
from ..watched import WatchedJob

# What the overlay answers where it cannot take a write.
_REFUSED_WRITE = (errno.EROFS, errno.EOVERFLOW, errno.EBUSY, errno.EXDEV)
# Native clients and child programs have their own words for a refused connection, and seldom keep its number.
_OF_A_CLIENT = re.compile(
    r"connection ?(refused|error|failed)|ConnectError|(not|n't|failed to|unable to) connect\b|max retries"
    r"|CalledProcessError",
    re.IGNORECASE,
)
# Nor do they keep that of a missing file. A script that looks before it opens one has an assertion.
_OF_A_MISSING_FILE = re.compile(
    r"no (such )?file|FileNotFound|not (exist|found|be opened)|(not|n't) (find|load|open)|^AssertionError",
    re.IGNORECASE,
)
_LONGEST_QUOTE = 200
_MOST_HOSTS = 3


@dataclass(frozen=True)
class Interruption:
    text: str
    doubt: Doubt = Doubt.CONNECTION_REFUSED


def _quote(error: Error) -> str:
    where = f" at {error.place.location}" if error.place.location else ""
    return f"failed{where} ({shortened(error.text, _LONGEST_QUOTE)})"


def _how_to_open(host: str) -> str:
    return f"If the job needs it, add --network {host}, which also lets the job write there"


def _refused(job: WatchedJob, connections: Sequence[RefusedConnection], outcome: str) -> Interruption:
    """The latest is the likeliest cause."""
    last = connections[-1]
    others = list(dict.fromkeys(each.host for each in connections if each.host != last.host))
    also = f" (and to {some(others, _MOST_HOSTS)})" if others else ""
    text = f"check refused a connection of {last.program} to {last.host}{also}, and the job {outcome}. "
    text += _how_to_open(last.host)
    # srun and docker call their daemons through a Unix socket, and ssh is a program of its own.
    if not job.ranks and (last.host[0] in "/@" or not last.program.startswith("python")):
        text += f". If that server starts the ranks, do not open it. {PUT_CHECK_INSIDE}"
    return Interruption(text)


def _offline_mode(job: WatchedJob, error: Error, story: str) -> Interruption | None:
    innermost = error.place.frames[-1].file if error.place.frames else ""
    for offline in job.offline:
        if re.search(offline.service.sign, f"{story}\n{innermost}"):
            mode = f"check keeps {offline.service.name} ({offline.host}) in its offline mode"
            return Interruption(f"{mode}, and the job {_quote(error)}. {_how_to_open(offline.host)}")
    return None


def _is_missing_on_some_nodes(job: WatchedJob, error: Error) -> bool:
    def is_missing(error: Error | None) -> bool:
        return error is not None and bool(_OF_A_MISSING_FILE.search(f"{error.text} {error.causes}"))

    return job.sandboxes > 1 and is_missing(error) and not all(is_missing(rank.error) for rank in job.ranks)


def _files_are_not_shared(outcome: str) -> Interruption:
    return Interruption(
        f"the job {outcome}. Each check has its own copy of the files, so a rank does not see what one under another "
        "check has written. If it needs such a file or folder, prepare that first, or check the job on one node",
        Doubt.ENDED_EARLY,
    )


def _since(connections: Sequence[RefusedConnection], time: float) -> list[RefusedConnection]:
    return [connection for connection in connections if connection.time > time]


def _noticed(connections: Sequence[RefusedConnection]) -> list[RefusedConnection]:
    """A job does not learn that a datagram was dropped, unless it waits for the reply there and then."""
    return [connection for connection in connections if not connection.is_a_datagram]


def behind_error(job: WatchedJob, error: Error, advanced: float = 0.0) -> Interruption | None:
    """``advanced`` is when the process that raised it last got anywhere, which shows the refusals that it survived."""
    if job.overlay and (error.errno in _REFUSED_WRITE or "Read-only file system" in error.message):
        return Interruption(f"the sandbox refused a write, and the job {_quote(error)}", Doubt.ENDED_EARLY)
    if catalogue.signed_by(error.text):
        return None
    if error.errno in NO_ROOM:
        advice = "Free some space. Under the sandbox its files go to TMPDIR, so you can set that to a larger disk"
        return Interruption(f"the job ran out of disk space, and {_quote(error)}. {advice}", Doubt.ENDED_EARLY)
    story = f"{error.text}\n{error.causes}"
    earlier = [connection for connection in job.refusals.connections if connection.time < error.time]
    fresh, earlier = _since(earlier, advanced), _noticed(earlier)
    was_told_so = earlier and "refused" in story
    if not was_told_so and (offline := _offline_mode(job, error, story)):
        return offline
    # A download that fails in silence shows before the first step, as a file that is missing.
    lacks_a_download = error.errno == errno.ENOENT and not any(rank.trace.steps for rank in job.ranks)
    if fresh or (earlier and (_OF_A_CLIENT.search(story) or lacks_a_download)):
        return _refused(job, fresh or earlier, _quote(error))
    return _files_are_not_shared(_quote(error)) if _is_missing_on_some_nodes(job, error) else None


def behind_silence(job: WatchedJob) -> Interruption | None:
    """For a job that has ended or stood still with no error of its own.

    A rank that waits in a collective waits for its peers. One that stands anywhere else may wait for a client's
    thread, however long ago that was refused, or for a file. One that has left or died counts only if it got nowhere
    after a refusal.
    """
    connections = job.refusals.connections
    if job.stop is Stop.ENOUGH:
        return None
    if not job.ranks:
        return _refused(job, connections, "got no further") if connections else None
    # NCCL lets a rank join while its peer has failed on the way there. A launcher's error counts by its words alone.
    for error in job.errors:
        if error.place.location and (found := behind_error(job, error, advanced=error.time)):
            return found
    for rank in job.ranks:
        if rank.error or rank.status.parked or rank.waits_in:
            continue
        fresh = _since(connections, rank.status.advanced)
        if rank.finished or rank.died:
            if fresh:
                return _refused(job, fresh, f"ended there on rank {rank.number}")
        elif job.stop in (Stop.STALLED, Stop.TIMED_OUT):
            outcome = f"stood still at {rank.place.location or 'a line of a library'}"
            if fresh or _noticed(connections):
                return _refused(job, fresh or _noticed(connections), outcome)
            if job.sandboxes > 1:
                return _files_are_not_shared(f"{outcome}, where it may only need a longer --timeout")
    return None
