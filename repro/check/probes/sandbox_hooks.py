"""What each Python process of a job adds to the sandbox (see ``check/sandbox``), after proving that it is inside."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
import shutil
import sys
from typing import Any, Callable

from .imports import after_import

# The supervisor's variables: the level in force, and a path that exists only inside the sandbox.
LEVEL, PROOF = "DDP_REPRO_CHECK_SANDBOX", "DDP_REPRO_CHECK_PROOF"
OVERLAY, LANDLOCK = "overlay", "landlock"
# In the scratch folder: the copies of the Landlock level, the names that the job has looked up, and a file that a
# process leaves if it finds itself outside.
COPIES, LOOKUPS, OUTSIDE = "copies", "lookups", "outside"
PUT_CHECK_INSIDE = (
    "Put check inside the program that starts the ranks, on every node. With Slurm: srun ddp-repro check -- torchrun "
    "... train.py, or with one task a GPU: srun ddp-repro check -- python train.py"
)
STARTED_OUTSIDE = (
    "a process of the job was started outside the sandbox, as by a daemon, so it was stopped before the script's first "
    f"line. {PUT_CHECK_INSIDE}"
)
_STATUS_OUTSIDE = 3  # as check's own for a job that it cannot judge


def _replace(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """``wrapper`` gets the original, and then the arguments."""
    original = getattr(owner, name)

    class Patched:
        """Not a function, which pathlib would bind as a method up to Python 3.10."""

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        def __reduce__(self) -> Any:
            return name

    patched = functools.update_wrapper(Patched(), original)
    patched.__module__ = owner.__name__
    setattr(owner, name, patched)


def _stop_if_outside(scratch: str) -> None:
    """A process that a daemon starts with the job's variables is no child of the supervisor, and nothing holds it."""
    if os.path.exists(os.environ[PROOF]):
        return
    with contextlib.suppress(OSError):  # on another node there is no such folder
        open(os.path.join(scratch, OUTSIDE), "w").close()
    os.write(2, f"ddp-repro: {STARTED_OUTSIDE}\n".encode())
    os._exit(_STATUS_OUTSIDE)


def _move_across_mounts(original: Callable[..., None], source: Any, target: Any, **kwargs: Any) -> None:
    """The overlay splits one file system into several, and cannot rename a folder that was there before."""
    try:
        original(source, target, **kwargs)
    except OSError as error:
        if error.errno != errno.EXDEV or kwargs:
            raise
        if os.path.isdir(source) and not os.path.islink(source):
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(source)
        else:
            shutil.copy2(source, target, follow_symlinks=False)
            os.unlink(source)


def _allow_entering_new_folders(scratch: str) -> None:
    """The supervisor can open a folder among the copies for a process, but cannot always make it the current one."""
    copies = os.path.join(scratch, COPIES, "")

    def actual(folder: Any) -> Any:
        if isinstance(folder, int) or not os.path.isdir(folder):
            return folder
        handle = os.open(folder, os.O_PATH)
        try:
            found = os.readlink(f"/proc/self/fd/{handle}")
        finally:
            os.close(handle)
        return found if found.startswith(copies) else os.path.realpath(folder)

    def start_there() -> None:
        popen = sys.modules["subprocess"].Popen
        original = popen.__init__

        @functools.wraps(original)
        def start(*args: Any, **kwargs: Any) -> None:
            if kwargs.get("cwd"):
                kwargs["cwd"] = actual(kwargs["cwd"])
            original(*args, **kwargs)

        popen.__init__ = start

    _replace(os, "chdir", lambda original, path: original(actual(path)))
    after_import("subprocess", start_there)


def _tell_lookup(scratch: str, name: Any, addresses: list[str], store_port: int = 0) -> None:
    """The supervisor sees only addresses. The user opens a host by its name, and is told of a refusal by that."""
    if isinstance(name, (str, bytes)):
        with contextlib.suppress(OSError), open(os.path.join(scratch, LOOKUPS), "ab", buffering=0) as lookups:
            lookups.write(json.dumps([os.fsdecode(name), sorted(set(addresses)), store_port]).encode() + b"\n")


def _tell_of_lookups(scratch: str) -> None:
    def getaddrinfo(original: Callable[..., Any], host: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(host, *args, **kwargs)
        _tell_lookup(scratch, host, [entry[4][0] for entry in found])
        return found

    _replace(sys.modules["socket"], "getaddrinfo", getaddrinfo)


def _tell_of_stores(scratch: str) -> None:
    """The job's store is the one server on another node that it must reach before any ``check`` there is known."""
    store = getattr(sys.modules["torch.distributed"], "TCPStore", None)
    if not store:
        return
    original = store.__init__

    def connect(self: Any, *args: Any, **kwargs: Any) -> None:
        given = {**dict(zip(("host_name", "port"), args)), **kwargs}
        host, port = given.get("host_name"), given.get("port")
        if isinstance(host, str) and isinstance(port, int):
            _tell_lookup(scratch, host, [], port)
        original(self, *args, **kwargs)

    store.__init__ = connect


def install(scratch: str) -> None:
    level = os.environ.get(LEVEL)
    if not level:
        return
    _stop_if_outside(scratch)
    after_import("socket", functools.partial(_tell_of_lookups, scratch))
    after_import("torch.distributed", functools.partial(_tell_of_stores, scratch))
    if level == OVERLAY:
        for name in ("rename", "replace"):
            _replace(os, name, _move_across_mounts)
    else:
        _allow_entering_new_folders(scratch)
