"""Applies the fixes that were asked for, and has each rank say so."""

from __future__ import annotations

import os
import sys
from typing import Any, Callable

import torch

from ... import fixes
from ...core.errors import CannotRun
from ...record.recorder import Patches


class Fixing:
    """Waits for the first module or process group.

    The end of ``import torch`` is too early: it may be in the middle of importing Lightning, which a fix needs.
    """

    def __init__(self, ids: list[str]) -> None:
        self._ids = ids
        self._applied = False
        self._announced: tuple[int, str | None] | None = None

    def install(self) -> None:
        patches = Patches()
        patches.around(torch.nn.Module, "__init__", self._build_module)
        if torch.distributed.is_available():
            patches.around(torch.distributed, "init_process_group", self._join)

    def _build_module(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if not self._applied:
            self._activate(os.environ.get("RANK") or os.environ.get("LOCAL_RANK"))
        original(*args, **kwargs)

    def _join(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._activate(str(torch.distributed.get_rank()))
        return result

    def _activate(self, rank: str | None) -> None:
        if not self._applied:
            self._applied = True
            try:
                fixes.apply(*self._ids)
            except CannotRun as error:
                sys.stderr.write(f"ddp-repro: {error}\n")
                sys.exit(error.exit_status)
        if self._announced != (os.getpid(), rank):  # a forked rank inherits the fixes, and speaks for itself
            self._announced = os.getpid(), rank
            who = f"rank {rank}" if rank else f"process {os.getpid()}"
            for name in self._ids:
                note = f" (a workaround: {fixes.setting(name)})" if fixes.setting(name) else ""
                sys.stderr.write(f"ddp-repro: fix {name} is active in {who}{note}\n")
            sys.stderr.flush()
