"""The system calls that name a file, a peer or a process, and what their arguments are."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from enum import Enum, auto


class Effect(Enum):
    OPEN = auto()
    INSPECT = auto()
    LIST = auto()
    ENTER = auto()  # changes the process itself, so nobody can do it on the process's behalf
    WHERE = auto()  # asks for the current folder
    HANDLE = auto()  # sets the handler of a signal
    CHANGE = auto()
    CREATE = auto()
    SPECIAL = auto()  # makes a pipe, a socket or a device
    LINK = auto()
    REMOVE = auto()
    RENAME = auto()


@dataclass(frozen=True)
class Syscall:
    """``arguments`` has a word for each:

    - ``path`` is followed if it is a link, ``name`` is not, and either is relative to the ``dir`` before it;
    - ``fd`` is an open file, and ``address`` a socket's;
    - ``flags`` are those of ``open``, ``at`` are the AT_ flags, and ``how`` those of a rename;
    - ``text`` is a string, ``in`` and ``out`` are buffers of the given size or else of ``size``, and ``_`` is a number.
    """

    name: str
    effect: Effect
    arguments: tuple[str, ...]


# Each architecture's column in the table, the number by which seccomp knows it, its seccomp call and its struct stat.
_ARCHITECTURES = {"x86_64": (0, 0xC000003E, 317, 144), "aarch64": (1, 0xC00000B7, 277, 128)}
_COLUMN, ARCHITECTURE, SECCOMP, _STAT_BYTES = _ARCHITECTURES.get(platform.machine(), (0, 0, 0, 0))
# These are answered with ENOSYS: they are new, so their callers fall back. They are io_uring_setup, whose operations
# no filter sees, openat2, fchmodat2 and the four *xattrat.
TOO_NEW = (425, 437, 452, 463, 464, 465, 466)
# A 32-bit program has other numbers, so its calls are not held. It gets no socket: these are the calls that make one.
SOCKET_IN_32_BITS = ((102, 359), (281,))[_COLUMN]
_SOCKET_CALLS = {
    "bind": (49, 200),
    "listen": (50, 201),
    "connect": (42, 203),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
}
OF_SOCKETS = {numbers[_COLUMN]: name for name, numbers in _SOCKET_CALLS.items()}
OF_SIGNALS = {(62, 129)[_COLUMN]: "kill", 424: "pidfd_send_signal"}

_TABLE = f"""
    2    -  open          OPEN     path flags _
   85    -  creat         OPEN     path _
  257   56  openat        OPEN     dir path flags _
    4    -  stat          INSPECT  path out:{_STAT_BYTES}
    6    -  lstat         INSPECT  name out:{_STAT_BYTES}
  262   79  newfstatat    INSPECT  dir path out:{_STAT_BYTES} at
  332  291  statx         INSPECT  dir path at _ out:256
  137   43  statfs        INSPECT  path out:120
   21    -  access        INSPECT  path _
  269   48  faccessat     INSPECT  dir path _
  439  439  faccessat2    INSPECT  dir path _ at
   89    -  readlink      INSPECT  name out size
  267   78  readlinkat    INSPECT  dir name out size
  191    8  getxattr      INSPECT  path text out size
  192    9  lgetxattr     INSPECT  name text out size
  194   11  listxattr     INSPECT  path out size
  195   12  llistxattr    INSPECT  name out size
  217   61  getdents64    LIST     fd out size
   79   17  getcwd        WHERE    out size
   80   49  chdir         ENTER    path
   59  221  execve        ENTER    path
   76   45  truncate      CHANGE   path _
   90    -  chmod         CHANGE   path _
   91   52  fchmod        CHANGE   fd _
  268   53  fchmodat      CHANGE   dir path _
   92    -  chown         CHANGE   path _ _
   93   55  fchown        CHANGE   fd _ _
   94    -  lchown        CHANGE   name _ _
  260   54  fchownat      CHANGE   dir path _ _ at
  132    -  utime         CHANGE   path in:16
  235    -  utimes        CHANGE   path in:32
  261    -  futimesat     CHANGE   dir path in:32
  280   88  utimensat     CHANGE   dir path in:32 at
  188    5  setxattr      CHANGE   path text in size _
  189    6  lsetxattr     CHANGE   name text in size _
  190    7  fsetxattr     CHANGE   fd text in size _
  197   14  removexattr   CHANGE   path text
  198   15  lremovexattr  CHANGE   name text
  199   16  fremovexattr  CHANGE   fd text
   83    -  mkdir         CREATE   name _
  258   34  mkdirat       CREATE   dir name _
   88    -  symlink       CREATE   text name
  266   36  symlinkat     CREATE   text dir name
  133    -  mknod         SPECIAL  name
  259   33  mknodat       SPECIAL  dir name
   49  200  bind          SPECIAL  _ address size
   86    -  link          LINK     name name
  265   37  linkat        LINK     dir name dir name at
   84    -  rmdir         REMOVE   name
   87    -  unlink        REMOVE   name
  263   35  unlinkat      REMOVE   dir name at
   82    -  rename        RENAME   name name
  264   38  renameat      RENAME   dir name dir name
  316  276  renameat2     RENAME   dir name dir name how
   13  134  rt_sigaction  HANDLE   _ in
"""


def _by_number() -> dict[int, Syscall]:
    calls = {}
    for row in _TABLE.strip().splitlines():
        columns = row.split()
        if columns[_COLUMN] != "-":
            calls[int(columns[_COLUMN])] = Syscall(columns[2], Effect[columns[3]], tuple(columns[4:]))
    return calls


BY_NUMBER = _by_number()
ONLY_READING = (Effect.INSPECT, Effect.LIST, Effect.ENTER, Effect.WHERE)
