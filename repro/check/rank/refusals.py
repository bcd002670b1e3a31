"""Writes that could not be redirected. The job ends at the first, and it is not the script's fault."""

from __future__ import annotations

import dis
import errno
import json
import os
import re
import time
import traceback
from typing import Any, Callable

from . import places

FOLDER = "refusals"
_NOT_THERE = re.compile(r"No such file|does not exist|unable to open", re.IGNORECASE)
_DENIED = re.compile(r"Permission denied|cannot be opened|readonly database", re.IGNORECASE)
_CHANGES_FILES = re.compile(
    r"(^|[;&|(]|\s-c|\bxargs|\bsudo)\s*(\S*/)?(rm|rmdir|mv|cp|ln|mkdir|touch|tee|rsync|tar|unzip|gzip|dd|truncate"
    r"|chmod|sed -i)\b(?![.-])|\s-delete\b|>\s*(?!/dev/)[\w./~$\"']"
)
_WORD = re.compile(r"""[^\s'"`,:()]+""")


def record(scratch: str, program: str, action: str, when: float) -> None:
    draft = os.path.join(scratch, FOLDER, f"{os.getpid()}.draft")
    with open(draft, "w", encoding="utf-8") as file:
        json.dump({"program": program, "action": action, "time": when}, file)
    os.replace(draft, os.path.join(scratch, FOLDER, f"{time.time_ns()}.json"))


def harmful_command(event: str, arguments: tuple[Any, ...]) -> str:
    """The command that this audit event starts, if it is known to change files."""
    if event == "os.system":
        words = ["sh", "-c", os.fsdecode(arguments[0])]
    elif event in ("subprocess.Popen", "os.exec", "os.posix_spawn"):
        words = [os.fsdecode(word) for word in arguments[1]]
    else:
        return ""
    if not words or os.path.basename(words[0]).startswith("python"):
        return ""
    if words[1:2] != ["-c"]:
        words = [word for word in words if ">" not in word]  # no shell reads these
    command = " ".join(words)
    return command if _CHANGES_FILES.search(command) else ""


def _paths_near(error: BaseException) -> list[str]:
    """Native code often leaves the path out of its message, but the line that called it has it in a variable."""
    paths = [word.rstrip(".") for word in _WORD.findall(str(error))]
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[-1:]:
        if frame.f_locals is not frame.f_globals:
            for value in frame.f_locals.values():
                if isinstance(value, (str, os.PathLike)):
                    paths.append(os.fsdecode(value))
    return paths


def _raised_by_python(error: BaseException) -> bool:
    """Whether a ``raise`` statement threw it, and not a call into native code."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return not last or dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def behind(error: BaseException, only_in_shadow: Callable[[str], bool], under_landlock: bool) -> str:
    """What native code was kept from doing, if that explains the error. For where system calls are not intercepted."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, OSError) and frames and places.ours(frames[-1].f_code.co_filename):
        return ""  # the redirect answers as the real files would
    if _raised_by_python(error):
        return ""
    if _NOT_THERE.search(str(error)):
        for path in _paths_near(error):
            if only_in_shadow(path):
                return f"use {path} from native code"
    if under_landlock and (_DENIED.search(str(error)) or getattr(error, "errno", None) == errno.EXDEV):
        return f"write from native code ({' '.join(str(error).split())[:200]})"
    return ""
