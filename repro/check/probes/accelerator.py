"""Notes the settings that accelerate accepts and does not apply."""

from __future__ import annotations

import os
import sys
from typing import Any, Callable

from ...core.events.libraries import ClipLeftToDeepSpeed, FsdpIgnored
from ...record.recorder import Patches
from . import places
from .imports import after_import
from .journal import RankJournal

_HOME = "accelerate.accelerator"


def install(journal: RankJournal, patches: Patches) -> None:
    def build(original: Callable[..., None], accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
        original(accelerator, *args, **kwargs)
        with journal.watching("accelerate"):
            # A plugin that is passed as an argument sets this variable too.
            wanted = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
            if wanted and accelerator.distributed_type == "MULTI_CPU":
                journal.write_once(FsdpIgnored(places.here()))

    def clip(original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
        with journal.watching("accelerate"):
            wrapped = getattr(accelerator, "deepspeed_engine_wrapped", None)
            if wrapped is not None:
                asked = float(args[1] if len(args) > 1 else kwargs["max_norm"])
                journal.write_once(ClipLeftToDeepSpeed(asked, float(wrapped.engine.gradient_clipping()), places.here()))
        return original(accelerator, *args, **kwargs)

    def imported() -> None:
        patches.around(sys.modules[_HOME].Accelerator, "__init__", build)
        patches.around(sys.modules[_HOME].Accelerator, "clip_grad_norm_", clip)

    after_import(_HOME, imported)
