"""Notices a ``load_state_dict`` that matches no key, which ``strict=False`` lets pass in silence."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ....core.events.resume import NoKeyMatched
from ....record.recorder import Patches
from .. import places
from ..journal import RankJournal


class Keys:
    """A script may try several spellings of the keys, or offer one dict to each of its models. So a miss is reported
    only if neither the model nor the dict has had a match by the next step. ``loads`` counts the calls.
    """

    def __init__(self, journal: RankJournal) -> None:
        self._journal = journal
        self._misses: list[tuple[set[object], NoKeyMatched]] = []
        self._matches: set[object] = set()
        self.loads = 0

    def install(self, patches: Patches) -> None:
        patches.around(torch.nn.Module, "load_state_dict", self._load)

    def _load(self, original: Callable[..., Any], model: Any, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(model, state_dict, *args, **kwargs)
        self.loads += 1
        missing, unexpected = getattr(result, "missing_keys", ()), getattr(result, "unexpected_keys", ())
        involved = {*map(id, model.modules()), (id(state_dict), frozenset(state_dict))}
        if missing and unexpected and set(unexpected).issuperset(state_dict):
            self._misses.append((involved, NoKeyMatched(places.here(), str(unexpected[0]), str(missing[0]))))
        elif state_dict:
            self._matches |= involved
        return result

    def report(self) -> None:
        for involved, miss in self._misses:
            if self._matches.isdisjoint(involved):
                self._journal.write_once(miss)
        self._misses, self._matches = [], set()
