"""Holds each rank back from its process group until all ranks are under a ``check``, and those have found each other.

A rank that is not would train on the real files, and it cannot train without its peers.

Rank 0 writes the job's master address to ``REQUEST``, and its ``check`` replies in ``ANSWER``: with a port and a key,
or with nothing if it has all ranks itself. The other ranks copy that from the job's store to ``INVITATION``. Each
``check`` writes ``ALL_HERE`` when the ranks may go on.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

from ...core.events.process import Membership

if TYPE_CHECKING:
    from .journal import RankJournal

REQUEST, ANSWER, INVITATION = "rendezvous.request", "rendezvous.answer", "rendezvous.invitation"
ALL_HERE = "rendezvous.complete"
_KEY, _IS_SET = "ddp-repro/invitation", "ddp-repro/invited"
_POLL_SECONDS = 0.05  # seldom enough for a waiting rank to count as idle


def publish(path: Path, content: bytes) -> None:
    """Whole or not at all."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.draft")
    draft.write_bytes(content)
    draft.replace(path)


def _innermost(store: Any) -> Any:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def _has_peers(world: int, backend: object, store: Any) -> bool:
    """Under MPI the world is not known yet. The ranks of a fake group do not exist, and a HashStore's are threads."""
    return world > 1 and "fake" not in str(backend) and type(_innermost(store)).__name__ != "HashStore"


class Rendezvous:
    """A rank waits without a limit of its own. Its ``check`` ends the job if the others never come."""

    def __init__(self, journal: RankJournal) -> None:
        self._journal, self._folder = journal, journal.folder

    def form_group(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Goes around torch's ``_new_process_group_helper``, which has the store and has not yet called any peer."""
        if sys.modules["torch"].distributed.is_initialized():
            return original(*args, **kwargs)
        world, rank, _, backend, store = args[:5]
        if _has_peers(world, backend, store) and os.environ.get("LOCAL_WORLD_SIZE") != str(world):
            self._journal.advance(arrival=Membership(int(rank), int(world), time.time()))
            self._journal.beat()
            self._wait(store, self._invite if rank == 0 else self._accept)
        return original(*args, **kwargs)

    def _wait(self, store: Any, do_our_part: Callable[[Any], bool]) -> None:
        done = False
        while not (self._folder / ALL_HERE).exists():
            done = done or do_our_part(store)
            time.sleep(_POLL_SECONDS)

    def _invite(self, store: Any) -> bool:
        if not (self._folder / REQUEST).exists():
            master = getattr(_innermost(store), "host", "") or os.environ.get("MASTER_ADDR", "")
            publish(self._folder / REQUEST, master.encode())
        with contextlib.suppress(FileNotFoundError):
            store.set(_KEY, (self._folder / ANSWER).read_text())
            return bool(store.add(_IS_SET, 1))
        return False

    def _accept(self, store: Any) -> bool:
        if not store.add(_IS_SET, 0):  # unlike get, it does not wait
            return False
        publish(self._folder / INVITATION, store.get(_KEY))
        return True
