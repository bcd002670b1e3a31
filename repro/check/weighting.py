"""Whether the ranks together train as one process does on the same samples."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import parity
from ..outcome import Comparison
from ..text import some
from .divergence import agree, exempt
from .evidence import Backward, Evidence, Term, Window
from .finding import Ledger
from .replay import Fit, Replay

SPREAD = 1.01  # of the weights of two items, below which they count as equal
COARSE_SPREAD = 1.03


@dataclass(frozen=True)
class _Item:
    """What one item of one term weighs in the synced gradient."""

    rank: int
    position: int
    backward: Backward
    term: Term
    weight: float


def _near(value: float, wanted: float) -> bool:
    return math.isclose(value, wanted, rel_tol=0.01)


def _rows(backward: Backward) -> int:
    return backward.inputs[0]["rows"] if backward.inputs else 0


def _peers(windows: Sequence[Window], shares: Sequence[float]) -> list[list[_Item]]:
    """The same term of the same line's loss, across ranks and micro-batches."""
    found: dict[object, list[tuple[int, int, Backward, list[Term]]]] = defaultdict(list)
    for rank, window in enumerate(windows):
        positions: dict[object, int] = defaultdict(int)
        for backward in window.micro_batches:
            positions[backward.location] += 1
            for kind in dict.fromkeys(term.kind for term in backward.terms):
                terms = [term for term in backward.terms if term.kind == kind and term.gradient]
                found[backward.location, kind].append((rank, positions[backward.location], backward, terms))
    groups = []
    for alike in found.values():
        counts = {len(terms) for *_, terms in alike}
        # A loop over the samples gives each a term of its own, and then the sample is the item.
        looped = all(len(terms) == _rows(backward) for _, _, backward, terms in alike) and max(counts) > 1
        # Terms that share out one weight, as mixup's two do, may split it differently on each rank.
        whole = [_Item(r, p, b, t[0], shares[r] * sum(term.weight for term in t)) for r, p, b, t in alike if t]
        if not looped and min(counts) > 0 and max(counts) > 1 and not _uneven(whole):
            groups.append(whole)
            continue
        for index in range(min(counts) if looped or len(counts) == 1 else 0):
            weights = [terms[index].gradient if looped else terms[index].weight for *_, terms in alike]
            groups.append([_Item(r, p, b, t[index], shares[r] * w) for (r, p, b, t), w in zip(alike, weights)])
    groups = [group for group in groups if len({item.rank for item in group}) > 1]
    return [group for group in groups if all(item.term.certain for item in group) or not _uneven(group)]


def _uneven(items: Sequence[_Item]) -> bool:
    bound = COARSE_SPREAD if any(item.term.coarse for item in items) else SPREAD
    return max(item.weight for item in items) > bound * min(item.weight for item in items)


def _uneven_between_ranks(items: Sequence[_Item]) -> bool:
    return any(_uneven([item for item in items if item.position == at]) for at in {item.position for item in items})


def _by_a_coefficient(items: Sequence[_Item], shares: Sequence[float]) -> bool:
    """Means over equal counts, times a number of each rank's own. An adaptive weight does that on purpose."""
    if not all(item.term.mean and item.term.count for item in items):
        return False
    normalisers = [
        dataclasses.replace(i, weight=shares[i.rank] * i.term.inside * i.term.divided / i.term.count) for i in items
    ]
    return not _uneven_between_ranks(normalisers)


def _report_weights(replay: Replay, fit: Fit, items: Sequence[_Item], where: str | None, ledger: Ledger) -> None:
    light, heavy = min(items, key=lambda item: item.weight), max(items, key=lambda item: item.weight)
    even = len(items) / sum(1 / item.weight for item in items) if light.weight > 1e-6 * heavy.weight else 0.0
    scale = {item.backward: even / item.weight if even else 1 / max(fit.shares[item.rank], 1e-30) for item in items}
    measure = replay.against(
        lambda rank, b: fit.shares[rank] * scale.get(b, 1.0) if even else 1, Comparison.LARGE_BATCH
    )
    ledger.measures.append(measure)
    summary = f"gradients differ from one process on the same samples from optimizer step {measure.step}"
    if not measure.holds and len(heavy.backward.terms) == 1:
        summary += f" (relative difference {measure.error:.2g})"
    places = [
        f"on rank {i.rank}" if light.rank != heavy.rank else f"in micro-batch {i.position}" for i in (heavy, light)
    ]
    detail = f"makes a sample or token weigh {heavy.weight / light.weight:.3g} times as much {places[0]} as {places[1]}"
    if not even:
        detail = f"steps on a gradient that leaves out the samples of rank {light.rank}"
    ledger.mismatch("unequal-sample-weights", summary, detail, where, measure.step, measure.parameters)


def _mass(windows: Sequence[Window]) -> float:
    """How many times the step counts its leading term, on the average rank. 1 for a mean over the step."""
    leading = (backward.leading for window in windows for backward in window.micro_batches)
    return sum(term.gradient for term in leading if term) / len(windows)


def _lost_gradient(windows: Sequence[Window], fit: Fit, ledger: Ledger) -> None:
    world, first = len(windows), windows[0]
    backwards = first.micro_batches
    # Each rank then holds its share of one global gradient, so the sum over ranks is right, and the mean too small.
    summed = any(
        _near(c, world) or (_near(c * len(backwards), world) and c != 1) for b in backwards for c in b.constants
    )
    summed = summed or _near(fit.factor or 0, world)
    for drop in (drop for window in windows for drop in window.dropped):
        if not (summed or drop.get("scaled") or (drop.get("scalar") and _mass(windows) > 0.99)):
            summary = f"gradients differ from one process on the same samples from optimizer step {first.number}"
            detail = f"feeds the result of {drop['collective']} to the loss, and no gradient flows back between ranks"
            names = tuple(name for name, gradient in first.step.gradients.items() if gradient)
            ledger.mismatch("collective-drops-gradients", summary, detail, drop["location"], first.number, names)


def _wrong_factor(windows: Sequence[Window], factor: float) -> bool:
    """A factor of the world size that is applied to the gradient, so that the loss does not show it."""
    world, backwards = len(windows), windows[0].micro_batches
    leading = backwards[-1].leading
    if not leading or any(window.dropped for window in windows):
        return False
    mass = _mass(windows) * (1 if leading.mean else leading.count * leading.inside)
    if _near(factor, 1 / world):
        return _near(mass, 1)
    averaged = leading.mean or _near(mass, 1)
    divided = any(_near(c * world, 1) for b in backwards for c in b.factors) and len(backwards) != world
    return _near(factor, world) and averaged and not divided and not _near(mass * factor, 1)


def _early_clip(windows: Sequence[Window]) -> str | None:
    """The line that clips a gradient which is not yet the whole step's."""
    first = windows[0]
    for clips in zip(*(window.clips for window in windows)):
        partial = first.last is not None and clips[0].after < first.last.number
        if partial or (clips[0].gradients and not agree([clip.gradients or {} for clip in clips])):
            return clips[0].location
    return None


def _clipped_early(windows: Sequence[Window], replay: Replay, ledger: Ledger) -> bool:
    location = _early_clip(windows)
    if location:
        measure = replay.against(lambda rank, backward: 1.0, Comparison.LARGE_BATCH)
        detail = "clips a part of the step's gradient, before the other ranks' or micro-batches' are added"
        ledger.mismatch(
            "clip-before-sync", parity.describe(measure), detail, location, measure.step, measure.parameters
        )
    return bool(location)


def compare(evidence: Evidence, steps: int, folder: Path, ledger: Ledger) -> None:
    """Over the first ``steps``, in which the ranks agree."""
    left_out, hooked = exempt(evidence), bool(evidence.events("comm_hook"))
    factors: list[tuple[Sequence[Window], float]] = []
    drifting: list[tuple[Replay, Fit, list[_Item]]] = []
    compared = weighed = 0
    for windows in evidence.steps[:steps]:
        replay = Replay(windows, left_out, folder, hooked) if not windows[0].step.skipped else None
        if not replay or replay.empty:
            continue
        if replay.unseen:
            ledger.gaps.append(f"one process: the gradients of {some(replay.unseen)} do not come from backward()")
            return
        fit, first = replay.fit(), windows[0]
        compared += 1
        if (not fit.measure.holds or len(set(fit.shares)) > 1) and _clipped_early(windows, replay, ledger):
            ledger.measures.append(fit.measure)
            return
        if not fit.measure.holds:
            size = f"relative difference {fit.measure.error:.2g} at step {first.number}"
            ledger.gaps.append(f"one process: the script changes gradients before or while it syncs them ({size})")
            return
        ledger.measures.append(fit.measure)
        _lost_gradient(windows, fit, ledger)
        factors.append((windows, fit.factor or 1.0))
        groups = _peers(windows, fit.shares)
        weighed += bool(groups)
        doubtful = [g for g in groups if _uneven_between_ranks(g) and _by_a_coefficient(g, fit.shares)]
        if doubtful:
            ledger.gaps.append(
                "the weight of each sample: a mean in the loss is multiplied by a number that differs between ranks. "
                "That is right for an adaptive or random weight, and wrong if it stands for a rank's own count"
            )
        groups = [group for group in groups if group not in doubtful]
        uneven = next(filter(_uneven_between_ranks, groups), None)
        if uneven and all(finding.bug != "unequal-sample-weights" for finding in ledger.findings):
            by_hand = len(set(fit.shares)) > 1 and next(iter(first.collectives.values()), first.location)
            line = next((term.location for term in _same_term(evidence, uneven[0]) if term.location), None)
            _report_weights(replay, fit, uneven, by_hand or line or uneven[0].backward.location, ledger)
        elif groups and all(map(_uneven, groups)) and len({_rows(b) for b in first.micro_batches}) == 1:
            drifting.append((replay, fit, groups[0]))
    _across_micro_batches(drifting, compared, ledger)
    _constant_factor(factors, ledger)
    coupled = any(b.coupled for windows in evidence.steps[:steps] for b in windows[0].micro_batches)
    if compared and not weighed:
        ledger.gaps.append("the weight of each sample: the loss is no sum or mean over samples that can be read")
    elif coupled or weighed < compared:
        ledger.limits.append("the weight of each sample in the part of the loss that is no sum or mean over samples")


def _same_term(evidence: Evidence, item: _Item) -> list[Term]:
    """Only the run's first loss knows its lines."""
    backwards = (b for b in evidence.steps[0][item.rank].backwards if b.location == item.backward.location)
    index = next(index for index, term in enumerate(item.backward.terms) if term is item.term)
    return [backward.terms[index] for backward in backwards if index < len(backward.terms)]


def _across_micro_batches(drifting: Sequence[tuple[Replay, Fit, list[_Item]]], steps: int, ledger: Ledger) -> None:
    """Weights that follow the data go up and down. Fixed weights for tasks, and a slow ramp, are on purpose."""
    ratios = [
        max(items, key=lambda i: i.position).weight / items[0].weight for *_, items in drifting if items[0].weight
    ]
    counted = all(len({item.term.count for item in items}) > 1 for *_, items in drifting)
    varies = len({round(ratio, 2) for ratio in ratios}) > 1 and (counted or min(ratios) < 1 < max(ratios))
    if 2 * len(drifting) > steps and varies:
        replay, fit, items = drifting[0]
        _report_weights(replay, fit, items, items[0].backward.loss_location, ledger)


def _constant_factor(factors: Sequence[tuple[Sequence[Window], float]], ledger: Ledger) -> None:
    if not factors:
        return
    windows, factor = factors[0]
    first = windows[0]
    if all(_wrong_factor(*pair) for pair in factors):
        summary = f"gradients are {factor:.3g} times those of one process from optimizer step {first.number}"
        detail = "adds the ranks' gradients up" if factor > 1 else "steps on an average that was divided again"
        location = first.collectives.get("all_reduce") or first.location
        names = tuple(name for name, gradient in first.step.gradients.items() if gradient)
        ledger.mismatch("gradients-not-averaged", summary, detail, location, first.number, names)
