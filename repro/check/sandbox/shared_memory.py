"""``/dev/shm``, which stays the real one: ranks talk through new files there, also across sandboxes.

What the job has not made is somebody's data, and is shielded as other files are. What it makes is removed at the end.
"""

from __future__ import annotations

import contextlib
import os
import shutil

FOLDER = "/dev/shm"
# These hold no data. The server of CUDA's MPS talks to its clients through the first, and Intel's OpenMP does not start
# until it has deleted the second that a killed process of the same id has left.
_NEVER_SHIELDED = (f"{FOLDER}/cuda.shm.", f"{FOLDER}/__KMP_REGISTERED_LIB_")


def entry_of(path: str) -> str:
    """The entry of the folder that ``path`` is or lies in, or the empty string."""
    return "/".join(path.split("/")[:4]) if path.startswith(FOLDER + "/") else ""


class SharedMemory:
    """``kept`` are the paths of the entries that are shielded: at first, those from before the job.

    The job has ``added`` the others.
    """

    def __init__(self) -> None:
        paths = [f"{FOLDER}/{name}" for name in os.listdir(FOLDER)] if os.path.isdir(FOLDER) else []
        self.kept = {path for path in paths if not path.startswith(_NEVER_SHIELDED)}
        self.added: set[str] = set()

    def note_new(self, path: str) -> None:
        """The job is about to make ``path``, which does not exist."""
        if path == entry_of(path) and path not in self.kept:
            self.added.add(path)

    def came_from_outside(self, path: str) -> bool:
        """Whether another program has made it since the job began."""
        entry = entry_of(path)
        is_known = entry in self.kept or entry in self.added or entry.startswith(_NEVER_SHIELDED)
        return not is_known and os.path.lexists(entry)

    def tidy(self) -> None:
        for path in self.added:
            with contextlib.suppress(OSError):
                os.unlink(path)
            shutil.rmtree(path, ignore_errors=True)
