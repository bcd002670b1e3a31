"""The process above a job. It isolates it, answers its file calls, and kills it once the controller has gone.

Its standard input is a socket to the controller. It sends a line with the ``Protection``, waits for a byte, starts the
job, and later sends a line with the command's exit status.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import sys
from typing import NoReturn

import psutil

from ..rank import shield
from ..rank.shadow import KERNEL_FOLDERS
from . import kernel, landlock, overlay, scratch, seccomp
from .interception import Interception
from .protection import SETTING, Protection

_LINUX = sys.platform == "linux"


def _isolate(folder: str) -> tuple[Protection, list[str]]:
    """Also returns the folders that an overlay covers."""
    setting = os.environ.get(SETTING)
    if not _LINUX or setting == "python":
        return Protection(), []
    abi, intercepts = landlock.version(), seccomp.available()
    if setting != "0" and kernel.holds_in_a_child(lambda: overlay.takes_writes(overlay.enter(folder))):
        # Landlock would add nothing, and would keep the job from starting a container.
        return Protection(True, intercepts), overlay.enter(folder)
    if setting != "0" and not intercepts and kernel.holds_in_a_child(lambda: overlay.enter(folder)):
        # It cannot take writes to the current folder, but guards others under the redirect.
        overlay.enter(folder, sealed=False)
    if abi:
        # The warden is bound too, so that no mistake of the interception's can reach a real file.
        landlock.restrict([folder, *KERNEL_FOLDERS], abi)
    return Protection(False, intercepts, abi), []


def _become(command: tuple[str, ...], protection: Protection, warden: socket.socket) -> NoReturn:
    try:
        if _LINUX:
            kernel.die_with_parent()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
            signal.signal(number, signal.SIG_DFL)
        os.setsid()  # a script's `kill 0` must not reach the warden
        if protection.interception:
            socket.send_fds(warden, [b"."], [seccomp.hold_calls(reads_too=not protection.overlay)])
        os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _start(command: tuple[str, ...], protection: Protection) -> tuple[int, list[int]]:
    """Returns the command's process id, and the descriptor on which its file calls arrive, if they do."""
    ours, theirs = socket.socketpair()
    child = os.fork()
    if not child:
        _become(command, protection, theirs)
    theirs.close()
    return child, socket.recv_fds(ours, 1, 1)[1]


def _reap(command: int, controller: socket.socket) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == command:
                controller.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))


def _watch(command: int, listeners: list[int], interception: Interception, controller: socket.socket) -> None:
    """Returns when the controller hangs up or dies."""
    signals, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    _reap(command, controller)
    sources = select.poll()
    for source in (controller.fileno(), signals, *listeners):
        sources.register(source, select.POLLIN)
    while True:
        for source, events in sources.poll():
            if source == controller.fileno():
                return
            if source == signals:
                os.read(signals, 4096)
                _reap(command, controller)
            elif not events & select.POLLIN:  # the job's last process has ended
                sources.unregister(source)
            elif request := seccomp.receive(source):
                interception.serve(request)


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


def main(folder: str, lock: str, *command: str) -> None:
    os.set_inheritable(int(lock), False)
    controller = socket.socket(fileno=0)
    protection, covered = _isolate(folder)
    os.environ[shield.MEANS] = protection.means
    if not covered:
        os.environ.update(scratch.stand_ins(folder))
    if _LINUX:
        kernel.adopt_orphans()
    controller.sendall(protection.line)
    if not controller.recv(1):
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        child, listeners = _start(command, protection)
        _watch(child, listeners, Interception(folder, covered), controller)
    finally:
        _kill_the_job()
