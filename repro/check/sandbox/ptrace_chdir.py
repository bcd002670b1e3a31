"""Takes a process into a folder of the copy-on-write layer, which nobody else can do for it.

The process waits in ``chdir``. It is given the open folder, stopped on its way out of the call, and sent back to the
same instruction with the registers of ``fchdir``.
"""

from __future__ import annotations

import ctypes
import os
import platform

from . import kernel
from .seccomp import Notification

_PTRACE, _CHDIR, _FCHDIR = 101, 80, 81
_GET_REGISTERS, _SET_REGISTERS, _DETACH, _SEIZE, _INTERRUPT = 12, 13, 17, 0x4206, 0x4207
_REGISTERS, _RAX, _RDI, _CURRENT_CALL, _RIP = 27, 10, 14, 15, 16  # struct user_regs_struct
_SYSCALL_INSTRUCTION_BYTES = 2
_THREADS_TOO = 0x40000000
# Nobody closes the folder, so each takes the place of the one before, at the last number under the usual limit.
_PLACE = 1023


def enter(request: Notification, folder: str) -> bool:
    """Answers the request, unless this is not x86-64 or the process may not be traced."""
    if platform.machine() != "x86_64":
        return False
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    place = f"/proc/{request.thread}/fd/{_PLACE}"
    taken = os.path.lexists(place) and not os.path.isdir(place)
    try:
        descriptor = request.hand_over(handle, os.O_CLOEXEC, 0 if taken else _PLACE)
        kernel.syscall(_PTRACE, _SEIZE, request.thread, 0, 0)
    except OSError:
        return False
    finally:
        os.close(handle)
    kernel.syscall(_PTRACE, _INTERRUPT, request.thread, 0, 0)
    request.answer(0)
    # An exit is left for the supervisor to collect.
    stop = os.waitid(os.P_PID, request.thread, os.WSTOPPED | os.WEXITED | os.WNOWAIT | _THREADS_TOO)
    if stop and stop.si_code == os.CLD_TRAPPED:
        _call_again(request.thread, descriptor)
        pending_signal = 0 if stop.si_status >> 8 else stop.si_status
        kernel.syscall(_PTRACE, _DETACH, request.thread, 0, pending_signal)
    return True


def _call_again(thread: int, descriptor: int) -> None:
    registers = (ctypes.c_ulong * _REGISTERS)()
    kernel.syscall(_PTRACE, _GET_REGISTERS, thread, 0, registers)
    if registers[_CURRENT_CALL] == _CHDIR:  # else a signal has taken it away, and it will ask again
        registers[_RAX], registers[_RDI] = _FCHDIR, descriptor
        registers[_RIP] -= _SYSCALL_INSTRUCTION_BYTES
        kernel.syscall(_PTRACE, _SET_REGISTERS, thread, 0, registers)
