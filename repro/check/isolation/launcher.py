"""The controller's end of the warden."""

from __future__ import annotations

import contextlib
import json
import select
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from ...core.errors import CannotRun
from .protection import Protection
from .scratch import Scratch

# Python starts isolated, which keeps the job's sitecustomize out of it. Our own path then comes last, since a user's
# repro.py may be on it.
_WARDEN = """
import json, sys
home, *path = json.loads(sys.argv[1])
sys.path.insert(0, home)
import repro
sys.path[:] = sys.path[1:] + path
from repro.check.isolation import warden
warden.main(*sys.argv[2:])
"""
_HOME = str(Path(__file__).parents[3])


class IsolatedCommand:
    """A command that is isolated and ready, and runs from ``start``. All its processes are below ``pid``."""

    def __init__(
        self, command: Sequence[str], scratch: Scratch, variables: Mapping[str, str], output: IO[bytes]
    ) -> None:
        self._socket, theirs = socket.socketpair()
        arguments = [json.dumps([_HOME, *sys.path]), str(scratch.folder), str(scratch.lock), *command]
        with theirs:
            self._warden = subprocess.Popen(
                [sys.executable, "-I", "-B", "-c", _WARDEN, *arguments],
                env=variables,
                stdin=theirs.fileno(),
                stdout=output,
                stderr=subprocess.STDOUT,
                # Ranks end themselves once this lock is free. That must wait until the shell above them is dead.
                pass_fds=[scratch.lock],
                start_new_session=True,
            )
        self.pid = self._warden.pid
        self._lines = self._socket.makefile("rb", buffering=0)
        self._status: int | None = None
        self._output = output
        self.protection = Protection(*json.loads(self._read_line()))

    def _read_line(self) -> bytes:
        line = self._lines.readline()
        if not line:
            status = self._warden.wait()
            self._output.seek(0)
            said = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise CannotRun(
                f"the process that shields your files ended with status {status}, so there is no verdict. Run check "
                f"again. The last output was: {said or 'none'}"
            )
        return line

    def start(self) -> None:
        self._socket.sendall(b".")

    def poll(self) -> int | None:
        """The command's exit status, once it has one."""
        if self._status is None and select.select([self._socket], [], [], 0)[0]:
            self._status = int(self._read_line())
        return self._status

    def close(self) -> None:
        """The warden then kills the job, just as when this process dies."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._warden.wait()
        self._lines.close()
        self._socket.close()
