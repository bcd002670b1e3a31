"""Finds out whether the script's next epoch repeats this one, as it does when nobody calls ``set_epoch``.

``Epochs`` compares each pass over the training data with the one before. Most epochs are longer than the watched
steps, so ``LookAhead`` then ends the pass early and lets the script run on, unwatched, into the next. Only the script's
own loop can tell: it may call ``set_epoch`` at the end of an epoch, or have no second one.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from typing import Any, Callable

import torch
import torch.distributed as dist

from ...core.events.samples import EpochCompared, NextEpoch
from ...record.recorder import Patches
from .epoch_share import Pass
from .journal import RankJournal

# How far a script is followed once its next epoch is seen to repeat. All ranks must stop at the same batch, so the
# model's size stands in for the clock: this is about a second of training, or none of a large model.
_MOST_BATCHES = 1000
_PARAMETERS_TIMES_BATCHES = 20_000_000
# A script that has called set_epoch is most likely sound. It gets this long to show otherwise, or two of its steps.
_SHORT_LOOK_SECONDS = 1.0
_BATCHES_OF_AN_EVALUATION = 2  # more than none, by which its mean would divide
_BATCHES_IN_HAND = 3  # a loop that prefetches trains on as many after its loader has run out
_REACHES_OUT = ("socket.getaddrinfo", "socket.gethostbyname", "subprocess.Popen", "os.system", "os.exec")


def _alike(one: Pass, other: Pass) -> bool:
    """A script may build its loader anew for each epoch."""
    return type(one.loader.sampler) is type(other.loader.sampler) and one.began.samples == other.began.samples


def _compare(earlier: Pass | None, later: Pass) -> NextEpoch | None:
    """``None`` while it is too early to say."""
    if not earlier or not earlier.ran_through or not earlier.needs_an_epoch or not _alike(earlier, later):
        return None
    # Of one dataset, the indices tell, whatever its augmentation. Of another, the contents must be equal too.
    same_data = earlier.loader.dataset is later.loader.dataset or earlier.first_rows == later.first_rows
    if not same_data or any(one != other for one, other in zip(earlier.head, later.head)):
        return NextEpoch.DIFFERS
    if len(later.head) < len(earlier.head):
        return None
    told_anew = all(before.epoch != now.epoch for before, now in zip(earlier.told, later.told))
    return NextEpoch.REPEATS_THOUGH_TOLD if told_anew else NextEpoch.REPEATS


class Epochs:
    def __init__(self, journal: RankJournal) -> None:
        self._journal = journal
        self._earlier: Pass | None = None
        self._latest: Pass | None = None
        self.since_the_end = 0  # how often the script has trained without a batch, since its pass ran out
        self.outcome: NextEpoch | None = None

    def trained(self, current: Pass, drew_a_batch: bool) -> None:
        if current is not self._latest:
            self._earlier, self._latest, self.since_the_end = self._latest, current, 0
        self.since_the_end += current.exhausted and not drew_a_batch
        # Training goes on with no new batch, and the script has kept the first: as itertools.cycle does.
        if self.since_the_end > _BATCHES_IN_HAND and current.needs_an_epoch and current.first_batch() is not None:
            self.report(current, NextEpoch.REPLAYS)
        elif outcome := _compare(self._earlier, current):
            self.report(current, outcome)

    def report(self, current: Pass, outcome: NextEpoch) -> None:
        if outcome is not self.outcome:
            self.outcome = outcome
            self._journal.trace.write(EpochCompared(current.began, outcome, watched=self._journal.active))


class LookAhead:
    """The rank stops at the answer, and before the script can reach the network or start a program."""

    def __init__(self, journal: RankJournal, epochs: Epochs, first: Pass, parameters: int) -> None:
        self._journal, self._epochs, self._first = journal, epochs, first
        # A script that ends within the batches that the cut has spared it would never have begun another epoch.
        spared = (first.began.length or 0) - first.drawn
        self._batches_to_follow = min(spared, _MOST_BATCHES, _PARAMETERS_TIMES_BATCHES // max(1, parameters))
        self._process = os.getpid()
        self._repeats = False

    def start(self, patches: Patches, trained: Callable[[], Pass | None], step_seconds: float) -> None:
        """``trained`` is to be called for each backward, and returns the pass that fed it."""
        self._epochs.report(self._first, NextEpoch.UNKNOWN)
        patches.around(torch.autograd, "backward", functools.partial(self._backward, trained))
        patches.around(dist, "destroy_process_group", self._leave)
        sys.addaudithook(self._audit)
        self._journal.go_ahead(self._leave)
        if any(told.by_script for told in self._first.told):
            timer = threading.Timer(max(_SHORT_LOOK_SECONDS, 2 * step_seconds), self._give_up)
            timer.daemon = True
            timer.start()

    def cuts(self, current: Pass) -> bool:
        """Whether this pass is to end now, and not draw its next batch."""
        if current is self._first:
            return True
        return current.drawn >= _BATCHES_OF_AN_EVALUATION and not self._repeats and not _alike(current, self._first)

    def _backward(
        self, trained: Callable[[], Pass | None], original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        current = trained() or self._first
        if self._epochs.outcome is NextEpoch.DIFFERS:
            self._journal.park()
        self._repeats = self._epochs.outcome is not NextEpoch.UNKNOWN
        since_the_cut = self._epochs.since_the_end if current is self._first else current.drawn
        if self._repeats and since_the_cut > self._batches_to_follow:
            self._journal.park()
        return original(*args, **kwargs)

    def _give_up(self) -> None:
        if not self._repeats:
            self._journal.advance(ahead=False)  # the controller then ends the job

    def _leave(self, *args: Any, **kwargs: Any) -> None:
        if not isinstance(sys.exc_info()[1], Exception):  # in a finally block, it may have failed because of the cut
            with_the_pass = self._first.exhausted and not self._repeats
            self._epochs.report(self._first, NextEpoch.ENDS_WITH_THE_PASS if with_the_pass else NextEpoch.ENDS_EARLIER)
        self._journal.park()

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        # An address that is a path belongs to a DataLoader's workers.
        connects = event == "socket.connect" and isinstance(arguments[1], tuple)
        if (connects or event in _REACHES_OUT) and os.getpid() == self._process:
            self._journal.park()
