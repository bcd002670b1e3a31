"""What one sample or token weighs in each step's synced gradient."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ...core.events.backward import BackwardRan, Term
from ..evidence import Evidence, derived
from .fits import FittedStep, fits
from .multipliers import with_a_loss

# Two weights count as equal below this ratio. A difference so small does not show in training.
SPREAD = 1.01
LOW_PRECISION_SPREAD = 1.03  # a 16-bit loss rounds its multiplier several times, by up to 0.4% each


@dataclass(frozen=True)
class Item:
    """What one item of one term weighs. ``position`` counts the rank's micro-batches in the step, from 1."""

    rank: int
    position: int
    backward: BackwardRan
    term: Term
    weight: float


# The same term of the same line's loss, across ranks and micro-batches.
Peers = Sequence[Item]


@dataclass(frozen=True)
class WeighedStep:
    """``doubtful`` says that peers were left out of ``groups``, because their weights may differ on purpose."""

    step: FittedStep
    groups: tuple[Peers, ...]
    doubtful: bool

    @property
    def readable(self) -> bool:
        return bool(self.groups) or self.doubtful


@dataclass(frozen=True)
class _TermsOfAKind:
    """In one micro-batch. ``share`` is its rank's in the synced gradient."""

    rank: int
    share: float
    position: int
    backward: BackwardRan
    terms: Sequence[Term]

    def item(self, index: int, weight: float) -> Item:
        return Item(self.rank, self.position, self.backward, self.terms[index], self.share * weight)

    def together(self) -> Item:
        return self.item(0, sum(term.weight for term in self.terms))


def uneven(items: Peers) -> bool:
    bound = LOW_PRECISION_SPREAD if any(item.term.low_precision for item in items) else SPREAD
    weights = [item.weight for item in items]
    return max(weights) > bound * min(weights)


def uneven_between_ranks(items: Peers) -> bool:
    by_position = defaultdict(list)
    for item in items:
        by_position[item.position].append(item)
    return any(map(uneven, by_position.values()))


def _by_line_and_kind(step: FittedStep) -> list[list[_TermsOfAKind]]:
    found = defaultdict(list)
    for rank, window in enumerate(step.fed):
        positions: Counter[str | None] = Counter()
        for backward in window.micro_batches:
            line = backward.location
            positions[line] += 1
            kinds: dict[str, list[Term]] = {}
            for term in backward.loss.terms:
                reached = kinds.setdefault(term.kind, [])
                if term.gradient:
                    reached.append(term)
            for kind, terms in kinds.items():
                found[line, kind].append(_TermsOfAKind(rank, step.fit.shares[rank], positions[line], backward, terms))
    return list(found.values())


def _pair_up(alike: Sequence[_TermsOfAKind]) -> list[Peers]:
    counts = {len(each.terms) for each in alike}
    # A loop over the samples gives each a term of its own, and then the sample is the item.
    looped = max(counts) > 1 and all(len(each.terms) == each.backward.feed.rows for each in alike)
    if not looped and min(counts) > 0 and max(counts) > 1:
        # Terms that share out one weight, as mixup's two do, may split it differently on each rank.
        whole = list(map(_TermsOfAKind.together, alike))
        if not uneven(whole):
            return [whole]
    if not looped and len(counts) > 1:
        return []
    groups: list[Peers] = []
    for index in range(min(counts)):
        items = []
        for each in alike:
            term = each.terms[index]
            items.append(each.item(index, term.gradient if looped else term.weight))
        groups.append(items)
    return groups


def _comparable(items: Peers, alone: bool) -> bool:
    """A multiplier that is itself trained may differ between ranks, so it can only speak for equal weights.

    A rank is ``alone`` if no other has a loss, as in one pipeline.
    """
    on_several_ranks = items[0].rank != items[-1].rank or alone
    return on_several_ranks and (all(item.term.certain for item in items) or not uneven(items))


def _by_a_coefficient(items: Peers, shares: Sequence[float]) -> bool:
    """Means over equal counts, times a number of each rank's own. An adaptive weight does that on purpose."""
    normalisers = []
    for item in items:
        term = item.term
        if not (term.mean and term.count):
            return False
        weight = shares[item.rank] * term.inside * term.divided / term.count
        normalisers.append(dataclasses.replace(item, weight=weight))
    return not uneven_between_ranks(normalisers)


def _weigh(step: FittedStep) -> WeighedStep:
    groups, doubtful, alone = [], False, len(with_a_loss(step.fed)) == 1
    for alike in _by_line_and_kind(step):
        for items in (items for items in _pair_up(alike) if _comparable(items, alone)):
            if uneven_between_ranks(items) and _by_a_coefficient(items, step.fit.shares):
                doubtful = True
            else:
                groups.append(items)
    return WeighedStep(step, tuple(groups), doubtful)


@derived
def weighed_steps(evidence: Evidence) -> tuple[WeighedStep, ...]:
    return tuple(map(_weigh, fits(evidence).steps))
