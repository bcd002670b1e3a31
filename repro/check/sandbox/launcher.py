"""The controller's end of the sandbox's supervisor."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import select
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from ...core.errors import CannotRun
from .access import Access
from .scratch import Scratch

# Python starts isolated, which keeps the job's sitecustomize out of it. Our own path then comes last, since a user's
# repro.py may be on it.
_SUPERVISOR = """
import json, sys
home, *path = json.loads(sys.argv[1])
sys.path.insert(0, home)
import repro
sys.path[:] = sys.path[1:] + path
from repro.check.sandbox import supervisor
supervisor.main(*sys.argv[2:])
"""
_HOME = str(Path(__file__).parents[3])


class SandboxedCommand:
    """A running command, all of whose processes are below ``pid``. ``overlay`` says whether one holds its files."""

    def __init__(
        self, command: Sequence[str], scratch: Scratch, access: Access, variables: Mapping[str, str], output: IO[bytes]
    ) -> None:
        self._socket, theirs = socket.socketpair()
        allowed = json.dumps(dataclasses.astuple(access))
        arguments = [json.dumps([_HOME, *sys.path]), str(scratch.folder), str(scratch.lock), allowed, *command]
        with theirs:
            self._supervisor = subprocess.Popen(
                [sys.executable, "-I", "-B", "-c", _SUPERVISOR, *arguments],
                env=variables,
                stdin=theirs.fileno(),
                stdout=output,
                stderr=subprocess.STDOUT,
                # Ranks end themselves once this lock is free. That must wait until the shell above them is dead.
                pass_fds=[scratch.lock],
                start_new_session=True,
            )
        self.pid = self._supervisor.pid
        self._lines = self._socket.makefile("rb", buffering=0)
        self._status: int | None = None
        self._output = output
        message = json.loads(self._read_line())
        if "refusal" in message:
            self.close()
            raise CannotRun(message["refusal"])
        self.overlay = bool(message["overlay"])

    def _read_line(self) -> bytes:
        line = self._lines.readline()
        if not line:
            status = self._supervisor.wait()
            self._output.seek(0)
            said = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise CannotRun(
                f"the process that shields your files ended with status {status}, so there is no verdict. Run check "
                f"again. The last output was: {said or 'none'}"
            )
        return line

    def poll(self) -> int | None:
        """The command's exit status, once it has one."""
        if self._status is None and select.select([self._socket], [], [], 0)[0]:
            self._status = json.loads(self._read_line())["status"]
        return self._status

    def keep_files(self) -> None:
        """Have a snapshot taken, in place of any earlier one."""
        self._socket.sendall(b".")
        while "status" in (message := json.loads(self._read_line())):
            self._status = message["status"]
        if message["trouble"]:
            raise CannotRun(
                f"cannot keep a copy of the checkpoint: {message['trouble']}. Set TMPDIR to a folder that has room for "
                "the job's files twice."
            )

    def close(self) -> None:
        """The supervisor then kills the job, just as when this process dies."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._supervisor.wait()
        self._lines.close()
        self._socket.close()
