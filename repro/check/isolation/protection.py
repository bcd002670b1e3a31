"""What stands between a job and the user's files, and what became of a write that could not be redirected."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from ..rank import refusals, shield
from .landlock import STOPS_TRUNCATION

SETTING = "DDP_REPRO_SANDBOX"


@dataclass(frozen=True)
class Protection:
    """``landlock`` is the version in force, or 0."""

    overlay: bool = False
    interception: bool = False
    landlock: int = 0

    @property
    def line(self) -> bytes:
        return json.dumps(dataclasses.astuple(self)).encode() + b"\n"

    @property
    def means(self) -> str:
        used = {shield.OVERLAY: self.overlay, shield.INTERCEPTION: self.interception, shield.LANDLOCK: self.landlock}
        return " ".join(name for name in used if used[name])

    @property
    def weakness(self) -> str:
        """How the job can still change a file, or the empty string."""
        if self.overlay or (self.landlock and self.interception):
            return ""
        if self.landlock >= STOPS_TRUNCATION:
            return "native code and other programs can change the modes and times of your files, but not their content"
        if self.landlock:
            return "this kernel's Landlock is old, so native code and other programs can still truncate your files"
        if self.interception:
            return (
                "with neither an overlay nor Landlock, your files are shielded only from the usual system calls; "
                "io_uring and 32-bit programs can change them"
            )
        return (
            "with neither an overlay nor Landlock, your files are shielded from Python and common writers such as "
            "torch.save only; other native code and programs, shell scripts included, can change them"
        )


@dataclass(frozen=True)
class Refusal:
    program: str
    action: str
    time: float

    @property
    def explanation(self) -> str:
        return (
            f"the job was ended when {self.program} tried to {self.action}. That cannot be kept apart from your files "
            "here. To watch further, turn that step off or put its path under $TMPDIR"
        )


def first_refusal(scratch: Path) -> Refusal | None:
    found = []
    for path in (scratch / refusals.FOLDER).glob("*.json"):
        found.append(Refusal(**json.loads(path.read_text(encoding="utf-8"))))
    return min(found, key=lambda refusal: refusal.time, default=None)
