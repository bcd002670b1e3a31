"""Lets the script run on into its next epoch, unwatched, to see whether that repeats this one.

Only the script's own loop can tell: it may call ``set_epoch`` at the end of an epoch, or have no second one. A long
epoch is cut short. The rank stops at the answer, and before the script can reach the network or start a program.
"""

from __future__ import annotations

import os
import sys
from typing import Any, Callable

import torch
import torch.distributed as dist

from ...core.events.samples import LookedAhead, NextEpoch
from ...record.recorder import Patches
from .journal import RankJournal
from .survey import HEAD, Pass

# Before the cut, a script that stops after so many steps may show it. All ranks must cut at the same batch, so the
# model's size stands in for the clock: this is some seconds of training, or none of a large model.
_MOST_BATCHES = 1000
_PARAMETERS_TIMES_BATCHES = 20_000_000
_BATCHES_OF_AN_EVALUATION = 2
_CACHED_BACKWARDS = 3  # after the end of a pass: more than a prefetching loop has in hand
_REACHES_OUT = ("socket.getaddrinfo", "socket.gethostbyname", "subprocess.Popen", "os.system", "os.exec")


class LookAhead:
    def __init__(self, journal: RankJournal, first: Pass, parameters: int) -> None:
        self._journal, self._first, self._latest = journal, first, first
        self._cut = first.drawn + min(_MOST_BATCHES, _PARAMETERS_TIMES_BATCHES // max(1, parameters))
        self._process = os.getpid()
        self._since_the_end = 0

    def start(self, patches: Patches) -> None:
        self._journal.trace.write(LookedAhead(self._first.number))
        patches.around(torch.autograd, "backward", self._backward)
        patches.around(dist, "destroy_process_group", self._leave)
        sys.addaudithook(self._audit)
        self._journal.go_ahead(self._leave)

    def cuts(self, current: Pass) -> bool:
        """Whether this pass is to end now, and not draw its next batch."""
        self._latest = current
        if current is self._first:
            return current.drawn >= self._cut
        return current.drawn >= _BATCHES_OF_AN_EVALUATION and not self._follows_the_first(current)

    def _follows_the_first(self, current: Pass) -> bool:
        """A script may build its loader anew for each epoch."""
        return current is not self._first and len(current.asked) > 0 and _alike(current.loader, self._first.loader)

    def _backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        first, latest = self._first, self._latest
        if self._follows_the_first(latest) and (len(latest.head) >= len(first.head) or latest.exhausted):
            self._answer(NextEpoch.REPEATS if _begin_alike(first, latest) else NextEpoch.DIFFERS)
        self._since_the_end += first.exhausted
        if first.cached and self._since_the_end > _CACHED_BACKWARDS:
            self._answer(NextEpoch.REPEATS)
        return original(*args, **kwargs)

    def _leave(self, *args: Any, **kwargs: Any) -> None:
        if isinstance(sys.exc_info()[1], Exception):  # in a finally block: it may have failed because of the cut
            self._journal.park()
        self._answer(NextEpoch.NEVER_COMES)

    def _answer(self, outcome: NextEpoch) -> None:
        self._journal.trace.write(LookedAhead(self._first.number, outcome))
        self._journal.park()

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        # An address that is a path belongs to a DataLoader's workers.
        connects = event == "socket.connect" and isinstance(arguments[1], tuple)
        if (connects or event in _REACHES_OUT) and os.getpid() == self._process:
            self._journal.park()


def _alike(one: Any, other: Any) -> bool:
    return type(one.sampler) is type(other.sampler) and len(one.dataset) == len(other.dataset)


def _begin_alike(first: Pass, later: Pass) -> bool:
    """Of one dataset, the indices tell, whatever its augmentation. Of another, the contents must be equal too."""
    ours, theirs = first.head[:HEAD], later.head[:HEAD]
    if first.loader.dataset is later.loader.dataset:
        ours, theirs = ([row.partition("|")[0] for row in head] for head in (ours, theirs))
    return ours == theirs
