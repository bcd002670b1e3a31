"""``/dev/shm``, which stays the real one: ranks talk through new files there, also across sandboxes.

What was there before the job is somebody's data, and is shielded as other files are. What the job adds is removed.
"""

from __future__ import annotations

import contextlib
import os
import shutil

FOLDER = "/dev/shm"
# The server of CUDA's MPS talks to its clients through these, so a private copy would cut the job off from the GPU.
_SHARED_WITH_THE_DRIVER = "cuda.shm."


class SharedMemory:
    """``kept`` are the paths of the entries from before the job."""

    def __init__(self) -> None:
        names = os.listdir(FOLDER) if os.path.isdir(FOLDER) else []
        self.kept = frozenset(f"{FOLDER}/{name}" for name in names if not name.startswith(_SHARED_WITH_THE_DRIVER))
        self._added: set[str] = set()

    def note_new(self, path: str) -> None:
        """The job is about to make ``path``, which does not exist."""
        if os.path.dirname(path) == FOLDER and path not in self.kept:
            self._added.add(path)

    def tidy(self) -> None:
        for path in self._added:
            with contextlib.suppress(OSError):
                os.unlink(path)
            shutil.rmtree(path, ignore_errors=True)
