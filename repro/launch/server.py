"""The controller's handle on a fork server."""

from __future__ import annotations

import json
import os
import select
import socket
import subprocess
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..core.errors import CannotRun
from .inside.job import REQUEST_BYTES

SCRIPT = Path(__file__).with_name("inside") / "server.py"
_IMPORT_SECONDS = 600  # a first import from a network disk can take minutes

# Native thread pools do not survive a fork, and without NVML torch starts the CUDA driver to count GPUs.
_FORK_SAFE = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class ForkServer:
    """``hazard`` says why ranks are spawned and not forked; it is empty where forking is safe."""

    def __init__(self, python: Path, scratch: Path, environ: Mapping[str, str]) -> None:
        self.hazard = ""
        self._python = python
        self._log = scratch / "server.log"
        self._imports: dict[str, str] = {}  # module, and its error if it failed
        self._sending, self._importing = threading.Lock(), threading.Lock()
        self.control, theirs = socket.socketpair()
        with theirs, self._log.open("wb") as log:
            try:
                self.process = subprocess.Popen(
                    [str(python), "-u", str(SCRIPT), "server", str(scratch), str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    # Importing torch._dynamo makes its cache folder.
                    env={"TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"), **environ, **_FORK_SAFE},
                    start_new_session=True,  # Ctrl-C is for the controller, which then ends the ranks in order
                )
            except OSError as error:
                self.control.close()
                raise CannotRun(f"cannot start {python}: {error.strerror}") from error

    def request(self, message: Mapping[str, object], fds: Sequence[int]) -> None:
        with self._sending:
            socket.send_fds(self.control, [json.dumps(message).encode().ljust(REQUEST_BYTES)], fds)

    def preload(self, modules: Iterable[str], path: Sequence[str] = ()) -> dict[str, str]:
        """Import modules in the server, once each, looking in ``path`` too. Returns the error of each that failed."""
        modules = list(modules)
        with self._importing:
            if new := [module for module in modules if module not in self._imports]:
                errors, self.hazard = self._import(new, path)
                self._imports.update({**dict.fromkeys(new, ""), **errors})
        return {module: self._imports[module] for module in modules if self._imports[module]}

    def _import(self, modules: Sequence[str], path: Sequence[str]) -> tuple[dict[str, str], str]:
        ours, theirs = socket.socketpair()
        ours.settimeout(_IMPORT_SECONDS)
        try:
            with theirs:
                self.request({"preload": True}, [theirs.fileno()])
            ours.sendall(json.dumps([modules, path]).encode() + b"\n")
            with ours.makefile() as reply:
                errors, hazard = json.loads(reply.readline())
            return errors, hazard
        except (OSError, ValueError) as error:
            self.close()
            log = self._log.read_text(errors="replace")[-2000:] if self._log.exists() else ""
            ending = f"ended with status {self.process.returncode}"
            raise CannotRun(f"{self._python} {ending} while importing {modules}.\n{log}".strip()) from error
        finally:
            ours.close()

    @property
    def alive(self) -> bool:
        """The socket closes before the process can be waited for, and the server never writes to it."""
        poll = select.poll()
        if self.control.fileno() < 0:
            return False
        poll.register(self.control, select.POLLIN)
        return not poll.poll(0)

    def close(self) -> None:
        """The server ends its ranks when its socket closes. If it must be killed, they die with it."""
        self.control.close()
        try:
            self.process.wait(1)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def environment_for(python: Path | None, extra: Mapping[str, str]) -> dict[str, str]:
    """This process's environment as it is now. Another interpreter must not find this one's packages."""
    foreign = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV") if python else ()
    return {**{name: value for name, value in os.environ.items() if name not in foreign}, **extra}
