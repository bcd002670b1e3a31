"""Chooses how this machine can keep a job from the user's files, sets that up, or says why it cannot."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from ...core.errors import BadInput, CannotRun
from ..probes.sandbox_hooks import COPIES
from . import kernel, landlock, overlay, scratch, seccomp
from .access import Access
from .copy_on_write import KERNEL_FOLDERS, CopyOnWrite
from .overlay import Overlay
from .shared_memory import SharedMemory

SETTING = "DDP_REPRO_SANDBOX"
_WITHOUT = "To run the job on your real files and network, point it at a scratch folder and add --unshielded."


@dataclass(frozen=True)
class Sandbox:
    """What is in force. Without an ``overlay``, the files are held by Landlock and the ``layer``.

    ``proof`` is a path that exists only for a process inside. ``variables`` go to the job.
    """

    layer: CopyOnWrite
    overlay: Overlay | None
    holds_calls: bool
    proof: str
    variables: dict[str, str]


def require_a_known_setting(access: Access) -> None:
    if os.environ.get(SETTING) == "python" and not access.real_files:
        raise BadInput(f"{SETTING}=python is no level of the sandbox, as native code passes it. Unset it. {_WITHOUT}")


def _overlay_takes_writes(folder: str, memory: SharedMemory, *places: str) -> bool:
    """A trial in a child process, since mounts cannot be taken back."""
    return kernel.holds_in_a_child(lambda: all(map(Overlay(folder, memory).takes_writes, places)))


def _with_overlay(folder: str, memory: SharedMemory, holds_calls: bool) -> Sandbox:
    """Landlock would add nothing here, and would keep the job from starting a container."""
    mounted = Overlay(folder, memory)
    variables = {} if mounted.takes_writes(os.path.dirname(folder)) else scratch.stand_ins(folder, memory)
    return Sandbox(CopyOnWrite(folder, memory.kept), mounted, holds_calls, mounted.private_path(), variables)


def _with_landlock(folder: str, memory: SharedMemory) -> Sandbox:
    # The supervisor is bound too, so that no mistake of its own can reach a real file.
    landlock.restrict([folder, *KERNEL_FOLDERS], landlock.version())
    proof = f"/.{os.path.basename(folder)}"
    os.mkdir(os.path.join(folder, COPIES) + proof)
    return Sandbox(CopyOnWrite(folder, memory.kept), None, True, proof, scratch.stand_ins(folder, memory))


def _why_no_overlay(folder: str, memory: SharedMemory) -> str:
    if os.environ.get(SETTING) == "0":
        return f"{SETTING}=0 rules out the overlay"
    if not _overlay_takes_writes(folder, memory):
        return "this system allows no overlay in a mount namespace"
    return f"an overlay cannot take writes to {os.getcwd()}{overlay.beside_a_mount(os.getcwd())}"


def enter(folder: str, access: Access, memory: SharedMemory) -> Sandbox:
    """Puts this process, and all that it starts, into a sandbox whose writes go to ``folder``."""
    if sys.platform != "linux":
        raise CannotRun(f"check can keep a job from your files and the network on Linux only. {_WITHOUT}")
    holds_calls, has_landlock = seccomp.available(), bool(landlock.version())
    # Landlock takes writes anywhere, so with it at hand the overlay must take those to the temporary folder too.
    places = [os.getcwd(), os.path.dirname(folder)] if holds_calls and has_landlock else [os.getcwd()]
    if os.environ.get(SETTING) != "0" and _overlay_takes_writes(folder, memory, *places):
        if not holds_calls and not access.all_hosts:
            raise CannotRun(
                f"check cannot keep the job off the network here: {seccomp.UNAVAILABLE}. Turn off its trackers and "
                "uploads, and add --network all. Your files stay shielded."
            )
        return _with_overlay(folder, memory, holds_calls)
    if holds_calls and has_landlock:
        return _with_landlock(folder, memory)
    other = seccomp.UNAVAILABLE if has_landlock else "this kernel has no Landlock (Linux 5.13, if it is switched on)"
    raise CannotRun(
        f"check cannot keep the job from your files here: {_why_no_overlay(folder, memory)}, and {other}. {_WITHOUT}"
    )
