"""The process above a job. It sets up the sandbox, answers the job's calls, and kills it once the controller has gone.

Its standard input is a socket to the controller. It sends a line of JSON that says whether there is an overlay, or why
there is no sandbox, and later a line with the command's exit status. Sent a byte, it keeps a snapshot of the job's
files, and answers with a line.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import queue
import select
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

import psutil

from ...core.errors import CannotRun
from ..probes import sandbox_hooks
from . import kernel, levels, seccomp, signals, snapshot, syscalls
from .access import Access, Host
from .files import Files
from .levels import Sandbox
from .network import Network
from .shared_memory import SharedMemory

_LINUX = sys.platform == "linux"
_TICK_SECONDS = 0.05  # a connection to another node may wait for news, which comes ten times a second


class _Calls:
    """Hands each system call that the job waits in to the part that answers it."""

    def __init__(self, folder: str, sandbox: Sandbox, access: Access, memory: SharedMemory) -> None:
        self._files = Files(folder, sandbox.layer, sandbox.overlay, memory)
        self.network = Network(folder, access, sandbox.overlay)
        self.keep_files = functools.partial(snapshot.keep, folder, sandbox, memory)

    def serve(self, request: seccomp.Notification) -> None:
        if request.number in syscalls.OF_SIGNALS:
            signals.serve(request)
        elif request.number not in syscalls.OF_SOCKETS:
            self._files.serve(request)
        elif request.number in syscalls.BY_NUMBER:  # bind can also make a file
            self.network.note(request)
            self._files.serve(request)
        else:
            self.network.serve(request)


def _hold_calls(reads_too: bool, supervisor: socket.socket) -> None:
    """To send a descriptor is itself a call that would be held. A thread from before the filter is free of it."""
    listeners: queue.SimpleQueue[int] = queue.SimpleQueue()
    sender = threading.Thread(target=lambda: socket.send_fds(supervisor, [b"."], [listeners.get()]), daemon=True)
    sender.start()
    listeners.put(seccomp.hold_calls(reads_too))
    sender.join()


def _become(command: tuple[str, ...], folder: str, sandbox: Sandbox | None, supervisor: socket.socket) -> NoReturn:
    try:
        if _LINUX:
            kernel.die_with_parent()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
            signal.signal(number, signal.SIG_DFL)
        os.setsid()  # a script's `kill 0` must not reach the supervisor
        if sandbox and sandbox.holds_calls:
            _hold_calls(not sandbox.overlay, supervisor)
        snapshot.put_back(folder)
        os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _start(command: tuple[str, ...], folder: str, sandbox: Sandbox | None) -> tuple[int, list[int]]:
    """Returns the command's process id, and the descriptor on which its calls arrive, if they do."""
    ours, theirs = socket.socketpair()
    child = os.fork()
    if not child:
        _become(command, folder, sandbox, theirs)
    theirs.close()
    return child, socket.recv_fds(ours, 1, 1)[1]


def _reap(command: int, controller: socket.socket) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == command:
                _tell(controller, status=os.waitstatus_to_exitcode(ended[1]))


def _watch(command: int, listeners: list[int], calls: _Calls | None, controller: socket.socket) -> None:
    """Returns when the controller hangs up or dies."""
    wakeups, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    _reap(command, controller)
    sources = select.poll()
    for source in (controller.fileno(), wakeups, *listeners):
        sources.register(source, select.POLLIN)
    next_tick = 0.0
    while True:
        for source, events in sources.poll(1000 * _TICK_SECONDS):
            if source == controller.fileno():
                if not calls or not controller.recv(1):
                    return
                _tell(controller, trouble=calls.keep_files())
            elif source == wakeups:
                os.read(wakeups, 4096)
                _reap(command, controller)
            elif not events & select.POLLIN:  # the job's last process has ended
                sources.unregister(source)
            elif calls and (request := seccomp.receive(source)):
                calls.serve(request)
        if calls and time.monotonic() >= next_tick:  # not after each call: an import makes many thousands
            next_tick = time.monotonic() + _TICK_SECONDS
            calls.network.tick()


def _kill_the_job() -> None:
    """All are stopped before any is killed, or a shell would see its child end and go on to the next command."""
    stopped: set[psutil.Process] = set()
    while running := [child for child in psutil.Process().children(recursive=True) if child not in stopped]:
        for process in running:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        stopped.update(running)
    for process in sorted(stopped, key=lambda each: each.pid):
        with contextlib.suppress(psutil.Error):
            process.kill()


def _tell(controller: socket.socket, **message: object) -> None:
    controller.sendall(json.dumps(message).encode() + b"\n")


def main(folder: str, lock: str, allowed: str, *command: str) -> None:
    """``allowed`` has the fields of an ``Access``, as JSON."""
    os.set_inheritable(int(lock), False)
    controller, memory = socket.socket(fileno=0), SharedMemory()
    hosts, all_hosts, real_files = json.loads(allowed)
    access = Access(tuple(Host(*host) for host in hosts), all_hosts, real_files)
    try:
        sandbox = None if access.real_files else levels.enter(folder, access, memory)
    except CannotRun as error:
        return _tell(controller, refusal=str(error))
    if sandbox:
        os.environ.update(sandbox.variables)
        os.environ[sandbox_hooks.PROOF] = sandbox.proof
        os.environ[sandbox_hooks.LEVEL] = sandbox_hooks.OVERLAY if sandbox.overlay else sandbox_hooks.LANDLOCK
    if _LINUX:
        kernel.adopt_orphans()
    _tell(controller, overlay=bool(sandbox and sandbox.overlay))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        child, listeners = _start(command, folder, sandbox)
        _watch(child, listeners, _Calls(folder, sandbox, access, memory) if sandbox else None, controller)
    finally:
        _kill_the_job()
        memory.tidy()
