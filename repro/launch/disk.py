"""Tells a job that failed from one whose working files did not fit on the disk."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ..core.errors import CannotRun
from ..core.outcome import Failure

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# A write that fails has first taken all the room that there was. This allows for what other jobs have freed since.
_LEAST_ROOM = 1 << 20


def require_room(folder: Path) -> None:
    """By writing, because a quota does not show in a disk's free space. Call it before the job's files are removed."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_LEAST_ROOM))
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise CannotRun(
            f"the job's working files do not fit in {tempfile.gettempdir()} ({error.strerror}), so there is no "
            "verdict. Free some space, or set TMPDIR to a larger disk."
        ) from None


def stop_if_a_rank_ran_out(failures: Iterable[Failure]) -> None:
    """By the ranks' errors, because a job beside this one may have ended and made room, or /dev/shm may be full."""
    for failure in failures:
        if os.strerror(errno.ENOSPC) in failure.text:
            raise CannotRun(
                f"rank {failure.rank} found no space left on a device, so there is no verdict ({failure.text[-300:]}). "
                f"Free some in {tempfile.gettempdir()} and /dev/shm, or set TMPDIR to a larger disk."
            )
