"""The fork server: imports the heavy libraries once, then forks a fresh process for every rank.

It runs as a script, under any interpreter. It never starts a thread, runs backward or touches CUDA,
since a fork would inherit the wreck. When the controller goes, it ends the ranks and removes their files.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import gc
import importlib
import importlib.util
import json
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

_PR_SET_PDEATHSIG = 1


def _load_package() -> None:
    """By path: the folder above it may be the site-packages of another stack."""
    root = Path(__file__).resolve().parents[2]
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != root / "launch" / "inside"]
    spec = importlib.util.spec_from_file_location("repro", root / "__init__.py")
    assert spec
    assert spec.loader
    sys.modules["repro"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["repro"])


def _inside(name: str) -> Any:
    return importlib.import_module(f"repro.launch.inside.{name}")


def _tell(pipe: int, *message: object) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, json.dumps(message).encode() + b"\n")


class Server:
    def __init__(self, control: int) -> None:
        self.control = socket.socket(fileno=control)
        self.controller = os.getppid()
        self.pipes: dict[int, int] = {}  # a rank's pid, and where to report its end
        self.forkable = True
        self.rank = _inside("rank")
        self.prctl = getattr(ctypes.CDLL(None), "prctl", None)
        self.wake, self.waker = os.pipe()
        os.set_blocking(self.waker, False)
        signal.set_wakeup_fd(self.waker)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        # A fork of the controller can hold the socket open after it has died, so watch the parent too.
        while os.getppid() == self.controller:
            ready = select.select([self.control.fileno(), self.wake], [], [], 0.25)[0]
            if self.wake in ready:
                os.read(self.wake, 4096)
            self.reap()
            if self.control.fileno() in ready and not self.answer():
                return

    def answer(self) -> bool:
        fds = array.array("i")
        size = _inside("job").REQUEST_BYTES
        data, extras, _, _ = self.control.recvmsg(size, socket.CMSG_LEN(3 * fds.itemsize), socket.MSG_WAITALL)
        if not data:
            return False
        fds.frombytes(extras[0][2])
        request = json.loads(data)
        if "preload" in request:
            self.preload(fds[0])
        else:
            self.fork(request["folder"], request["rank"], *fds)
        return True

    def preload(self, reply: int) -> None:
        with open(reply, "rb", closefd=False) as request:
            os.set_blocking(reply, True)
            modules, path = json.loads(request.readline())
        sys.path += [entry for entry in path if entry not in sys.path]
        errors = {}
        gc.disable()
        for name in modules:
            try:
                importlib.import_module(name)
            except Exception:
                errors[name] = traceback.format_exc()[-2000:]
        # Frozen objects are never visited by a rank's collector, so their pages stay shared.
        gc.freeze()
        gc.enable()
        hazard = _inside("machine").fork_hazard()
        self.forkable = not hazard
        _tell(reply, errors, hazard)
        os.close(reply)

    def fork(self, folder: str, rank: int, status: int, stdout: int, stderr: int) -> None:
        server, pid = os.getpid(), os.fork()
        if pid == 0:
            try:
                self.become_rank(server, folder, rank, status, stdout, stderr)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        with contextlib.suppress(OSError):  # both sides set it, so it holds whichever runs first
            os.setpgid(pid, pid)
        self.pipes[pid] = status
        _tell(status, "started", pid)
        os.close(stdout)
        os.close(stderr)

    def become_rank(self, server: int, folder: str, rank: int, status: int, stdout: int, stderr: int) -> NoReturn:
        os.setpgid(0, 0)  # whatever the rank starts ends with it
        if self.prctl:
            self.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if os.getppid() != server:
            os._exit(1)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        self.control.close()
        for fd in (stdout, stderr, self.wake, self.waker, *self.pipes.values()):
            os.close(fd)
        if not self.forkable:
            os.set_inheritable(status, True)
            os.execv(sys.executable, [sys.executable, "-u", __file__, "rank", folder, str(rank), str(status)])
        self.rank.main(Path(folder), rank, status)
        os._exit(0)

    def reap(self) -> None:
        for pid in list(self.pipes):
            changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if not changed:
                continue
            if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
                _tell(self.pipes[pid], "stopped", os.WSTOPSIG(status) if os.WIFSTOPPED(status) else None)
                continue
            self.end_group(pid)
            pipe = self.pipes.pop(pid)
            _tell(pipe, "exited", os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status))
            os.close(pipe)

    @staticmethod
    def end_group(pid: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)

    def end_ranks(self) -> None:
        for pid in self.pipes:
            self.end_group(pid)
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def main(role: str, folder: str, *numbers: str) -> None:
    _load_package()
    if role == "rank":
        _inside("rank").main(Path(folder), *map(int, numbers))
    else:
        server = Server(int(numbers[0]))
        try:
            server.serve()
        finally:
            server.end_ranks()
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # unloading torch takes most of a second


if __name__ == "__main__":
    main(*sys.argv[1:])
