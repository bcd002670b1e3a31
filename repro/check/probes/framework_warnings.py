"""Passes on what the frameworks themselves warn of ranks. ``check`` hides the job's output, so it would be lost."""

from __future__ import annotations

import contextlib
import logging
import re
import warnings
from typing import Any, Callable

from ...core.events.decisions import FrameworkWarned
from ...record.recorder import Patches
from . import places
from .journal import RankJournal

_FRAMEWORKS = dict.fromkeys(("lightning", "pytorch_lightning", "lightning_fabric"), "Lightning")
_FRAMEWORKS.update({name: name for name in ("torch", "transformers", "accelerate")})
_OF_RANKS = re.compile(
    r"\branks\b|\brank[ _]?\d|\b(each|every|this|other|local|global)[ _]rank|\bdevices\b|device_ids|\bprocesses\b"
    r"|sync_dist|synchroni[sz]|no_sync|all.?reduce|world.size|distributed ?(sampler|setting)|\b(DDP|FSDP)\b",
    re.IGNORECASE,
)
_OF_DEPRECATION = re.compile(r"deprecat|FutureWarning|will be removed", re.IGNORECASE)
_LONGEST = 300  # four lines of a terminal


def install(journal: RankJournal, patches: Patches) -> None:
    def heard(module: object, kind: str, message: str) -> None:
        framework, text = _FRAMEWORKS.get(str(module).partition(".")[0]), " ".join(message.split())
        if framework and _OF_RANKS.search(text) and not _OF_DEPRECATION.search(f"{kind} {text}"):
            short = text if len(text) <= _LONGEST else f"{text[:_LONGEST].rpartition(' ')[0]} ..."
            journal.write_once(FrameworkWarned(framework, short))

    def warn(original: Callable[..., Any], warning: Any) -> Any:
        with contextlib.suppress(Exception):
            # The warning's own file is that of a caller. Lightning warns through a package of helpers.
            callers = (frame for frame in places.frames() if not places.ours(frame.f_code.co_filename))
            modules = (str(frame.f_globals.get("__name__")) for frame in callers)
            source = next(module for module in modules if not module.startswith("lightning_utilities"))
            heard(source, warning.category.__name__, str(warning.message))
        return original(warning)

    def log(original: Callable[..., Any], logger: logging.Logger, record: logging.LogRecord) -> Any:
        with contextlib.suppress(Exception):
            if record.levelno == logging.WARNING:
                heard(record.name, "", record.getMessage())
        return original(logger, record)

    patches.around(warnings, "_showwarnmsg", warn)  # unlike showwarning, no library replaces it
    patches.around(logging.Logger, "callHandlers", log)
