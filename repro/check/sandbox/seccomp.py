"""Has the kernel hold a job's system calls until the supervisor answers them. Needs no privilege."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import signal
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from . import kernel, syscalls
from .copy_on_write import WRITING
from .syscalls import Effect, Syscall

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_SET_FILTER, _SPECULATE, _NEW_LISTENER, _NO_INTERRUPTIONS = 1, 1 << 2, 1 << 3, 1 << 5
_RECEIVE, _SEND, _ADD_FILE = 0xC0502100, 0xC0182101, 0x40182103
_REQUEST = struct.Struct("QIIiIQ6q")
_CONTINUE = 1
_EMPTY_PATH = 0x1000
_PATH_MAX = 4096
_LENGTH_OF_ADDRESS = 5  # among the arguments of sendto; 0 for a socket that is connected
_SIGNAL = 1  # among the arguments of the calls that send one
UNAVAILABLE = (
    "seccomp cannot hold a job's system calls, which takes Linux 5.9 on x86-64 or ARM64, and no other program that "
    "holds them already"
)

_Instruction = tuple[int, int, int, int]


def _returns(action: int) -> _Instruction:
    return (_RETURN, 0, 0, action)


def _by_bits(position: int, bits: int, if_any: int, otherwise: int) -> list[_Instruction]:
    test = [(_LOAD, 0, 0, _ARGUMENTS + 8 * position), (_IF_ANY_BIT, 0, 1, bits)]
    return [*test, _returns(if_any), _returns(otherwise)]


def _rule(call: Syscall, reads_too: bool) -> list[_Instruction]:
    if call.effect is Effect.HANDLE:
        return [(_LOAD, 0, 0, _ARGUMENTS), (_IF_EQUAL, 0, 1, signal.SIGCHLD), _returns(_NOTIFY), _returns(_ALLOW)]
    if not reads_too and call.effect in syscalls.ONLY_READING:
        return [_returns(_ALLOW)]
    if not reads_too and "flags" in call.arguments:
        return _by_bits(call.arguments.index("flags"), WRITING, _NOTIFY, _ALLOW)
    if call.effect is Effect.INSPECT and "at" in call.arguments:  # glibc's fstat, which names no file
        return _by_bits(call.arguments.index("at"), _EMPTY_PATH, _ALLOW, _NOTIFY)
    return [_returns(_NOTIFY)]


def _for_32_bits() -> list[_Instruction]:
    program = [(_LOAD, 0, 0, _NUMBER)]
    for number in syscalls.SOCKET_IN_32_BITS:
        program += [(_IF_EQUAL, 0, 1, number), _returns(_FAIL | errno.EACCES)]
    return [*program, _returns(_ALLOW)]


def _program(reads_too: bool) -> list[_Instruction]:
    foreign = _for_32_bits()
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, len(foreign), 0, syscalls.ARCHITECTURE), *foreign]
    program.append((_LOAD, 0, 0, _NUMBER))
    for number, name in syscalls.OF_SOCKETS.items():
        rule = _by_bits(_LENGTH_OF_ADDRESS, 0xFFFFFFFF, _NOTIFY, _ALLOW) if name == "sendto" else [_returns(_NOTIFY)]
        program += [(_IF_EQUAL, 0, len(rule), number), *rule]
    for number in syscalls.OF_SIGNALS:  # the signal 0 only asks whether a process exists
        rule = _by_bits(_SIGNAL, 0xFFFFFFFF, _NOTIFY, _ALLOW)
        program += [(_IF_EQUAL, 0, len(rule), number), *rule]
    for number in syscalls.TOO_NEW:
        program += [(_IF_EQUAL, 0, 1, number), _returns(_FAIL | errno.ENOSYS)]
    for number, call in syscalls.BY_NUMBER.items():
        rule = _rule(call, reads_too)
        program += [(_IF_EQUAL, 0, len(rule), number), *rule]
    return [*program, _returns(_ALLOW)]


def _set_filter(header: bytes) -> int:
    flags = _NEW_LISTENER | _SPECULATE  # without the second, older kernels slow the job down against Spectre
    with contextlib.suppress(OSError):  # the flag came with Linux 5.19
        return kernel.syscall(syscalls.SECCOMP, _SET_FILTER, flags | _NO_INTERRUPTIONS, header)
    return kernel.syscall(syscalls.SECCOMP, _SET_FILTER, flags, header)


def listen(program: list[_Instruction]) -> int:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    with contextlib.suppress(PermissionError):  # whoever may mount need not keep the job from sudo and the like
        return _set_filter(header)
    kernel.forbid_new_privileges()
    return _set_filter(header)


def hold_calls(reads_too: bool) -> int:
    """From now on the calls of this thread and its children wait for whoever has the returned descriptor."""
    return listen(_program(reads_too))


def _can_hand_over_files() -> bool:
    try:
        Notification(listen([_returns(_ALLOW)]), 0, 0, 0, ()).hand_over(0, 0)
    except OSError as error:
        return error.errno == errno.ENOENT  # no such request, from a kernel that knows what was meant
    return False


def _can_reach_a_childs_memory() -> bool:
    child = os.fork()
    while not child:
        signal.pause()
    try:
        word = ctypes.create_string_buffer(8)
        Notification(0, 0, child, 0, ()).write(ctypes.addressof(word), b"reached")
    except OSError:
        return False
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    return True


def available() -> bool:
    if sys.platform != "linux" or not syscalls.ARCHITECTURE:
        return False
    return kernel.holds_in_a_child(_can_hand_over_files) and _can_reach_a_childs_memory()


@dataclass(frozen=True)
class Notification:
    """A call in which a thread of the job waits."""

    listener: int
    ticket: int
    thread: int
    number: int
    values: tuple[int, ...]

    @property
    def program(self) -> str:
        return os.path.basename(os.path.realpath(f"/proc/{self.thread}/exe"))

    @contextlib.contextmanager
    def _memory(self, flags: int) -> Iterator[int]:
        memory = os.open(f"/proc/{self.thread}/mem", flags)
        try:
            yield memory
        finally:
            os.close(memory)

    def read(self, address: int, size: int) -> bytes:
        with self._memory(os.O_RDONLY) as memory:
            return os.pread(memory, size, address)

    def text(self, address: int) -> bytes:
        return self.read(address, _PATH_MAX).partition(b"\0")[0] if address else b""

    def write(self, address: int, content: bytes) -> None:
        with self._memory(os.O_WRONLY) as memory:
            os.pwrite(memory, content, address)

    def hand_over(self, descriptor: int, flags: int, number: int = 0) -> int:
        """Gives the thread an open file, and returns the number that it has there: ``number``, or else a free one."""
        order = bytearray(struct.pack("QIIII", self.ticket, bool(number), descriptor, number, flags & os.O_CLOEXEC))
        return fcntl.ioctl(self.listener, _ADD_FILE, order)

    def answer(self, result: int | None, error: int = 0) -> None:
        """With no result, the kernel carries the call out as it was made."""
        reply = struct.pack("QqiI", self.ticket, result or 0, -error, _CONTINUE if result is None else 0)
        with contextlib.suppress(FileNotFoundError):  # a signal has taken the thread away
            fcntl.ioctl(self.listener, _SEND, reply)


def receive(listener: int) -> Notification | None:
    message = bytearray(_REQUEST.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, message)
    except (FileNotFoundError, InterruptedError):
        return None
    ticket, thread, _, number, _, _, *values = _REQUEST.unpack(message)
    return Notification(listener, ticket, thread, number, tuple(values))
