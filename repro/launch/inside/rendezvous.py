"""Passes the head node's address to the other nodes, through torchrun's store."""

from __future__ import annotations

from .job import Store
from .rank import open_store


def exchange(store: Store, message: str | None, timeout: float) -> str:
    """Publish ``message``, or wait for the node that does."""
    shared = open_store(store, timeout)
    if message is not None:
        shared.set("head", message)
    return shared.get("head").decode()
