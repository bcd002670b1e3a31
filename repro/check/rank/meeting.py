"""Tells the ``check`` on every node where the one beside rank 0 listens, through the job's own store.

Rank 0 writes the job's master address to ``REQUEST``, and its ``check`` replies in ``ANSWER``: with a port and a key,
or with nothing if it has all ranks itself. The other ranks copy that from the store to ``INVITATION``.
"""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Any, Callable

REQUEST, ANSWER, INVITATION = "meeting.request", "meeting.answer", "meeting.invitation"
_KEY, _IS_SET = "ddp-repro/invitation", "ddp-repro/invited"
# For a reply that takes a second or two. A rank waits this long in vain only if rank 0 is not under watch.
_PATIENCE_SECONDS = 6.0
_POLL_SECONDS = 0.02


def publish(path: Path, text: str) -> None:
    """Whole or not at all."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.draft")
    draft.write_text(text)
    draft.replace(path)


def _wait_until(ready: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not ready() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _master_address(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "host", "") or os.environ.get("MASTER_ADDR", ""))


class Meeting:
    """A failure here leaves the other nodes' ranks unseen, which is ``inconclusive``."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._store: Any = None  # for as long as an invitation may still come

    def begin(self) -> None:
        import torch.distributed as dist

        if os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size()):
            return
        with contextlib.suppress(Exception):
            store = dist.distributed_c10d._get_default_store()
            if dist.get_rank() == 0:
                self._invite(store)
            else:
                self._store = store
                _wait_until(self.look_for_invitation)

    def _invite(self, store: Any) -> None:
        publish(self._folder / REQUEST, _master_address(store))
        _wait_until((self._folder / ANSWER).exists)
        store.set(_KEY, (self._folder / ANSWER).read_text())
        store.add(_IS_SET, 1)

    def look_for_invitation(self) -> bool:
        """Whether there is nothing left to wait for. With NCCL, rank 0 may join long after the others."""
        store, self._store = self._store, None
        with contextlib.suppress(Exception):
            if store is not None and not store.add(_IS_SET, 0):  # unlike get, it does not wait
                self._store = store
            elif store is not None:
                publish(self._folder / INVITATION, store.get(_KEY).decode())
        return self._store is None
