"""Compares the synced gradient with what one process adds up from the same micro-batches."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy

from .. import parity
from ..outcome import Comparison, Measure
from ..trace import Step, Stored, Trace
from .divergence import agree
from .evidence import Backward, Window

BOUND = 1e-4
# For 16-bit parameters and compressing communication hooks, which round each sum.
COARSE_BOUND = 3e-2

_Values = dict[str, Any]  # a numpy array for each parameter


@dataclass(frozen=True)
class Fit:
    """``shares`` is how much of each rank's own gradient is in the synced one: 1 each for DDP's average.

    ``factor`` is the constant by which the gradient is multiplied between the backwards and the step (or its
    clipping), where one constant describes that.
    """

    measure: Measure
    shares: tuple[float, ...]
    factor: float | None


def _flat(values: _Values) -> Any:
    return numpy.concatenate(list(values.values()))


def _factor(seen: Any, wanted: Any) -> float:
    size = float(wanted @ wanted)
    return float(seen @ wanted) / size if size else 1.0


class Replay:
    """One optimizer step, on ranks that agree. ``unseen`` are parameters whose gradient came from no backward."""

    def __init__(self, windows: Sequence[Window], left_out: set[str], folder: Path, coarse: bool) -> None:
        self._windows, self._path = windows, folder / "replay.bin"
        self._bound = COARSE_BOUND if coarse or windows[0].coarse else BOUND
        held = {n: g for n, g in windows[0].step.gradients.items() if g and n not in left_out}
        self._final = {name: gradient.load().astype(float) for name, gradient in held.items()}
        self.unseen = [n for n, g in held.items() if g.norm and not any(w.sources.get(n) for w in windows)]
        self.empty = not any(gradient.norm for gradient in held.values())
        clips = [[c for c in w.clips if w.last and c.after == w.last.number and c.gradients] for w in windows]
        if all(clips):
            self._final = self._common([(c[0].gradients or {}, c[0].scale) for c in clips]) or self._final
        # DDP has synced by the end of the backward. What the script then does to all ranks alike is its own affair.
        lasts = [(window.last.after, window.last.scale) for window in windows if window.last]
        self._synced = (len(lasts) == len(windows) and self._common(lasts)) or self._final

    def _common(self, held: Sequence[tuple[Mapping[str, Stored], float]]) -> _Values | None:
        tensors = [{name: gradients.get(name) for name in self._final} for gradients, _ in held]
        if not all(tensors[0].values()) or not agree(tensors):
            return None
        return {name: held[0][0][name].load().astype(float) / held[0][1] for name in self._final}

    def _sum(self, weight: Callable[[int, Backward], float]) -> tuple[_Values, dict[str, float]]:
        """The mean over ranks of the weighted micro-batches, and the sum of their norms."""
        total = {name: numpy.zeros_like(values) for name, values in self._synced.items()}
        norms = dict.fromkeys(total, 0.0)
        for rank, window in enumerate(self._windows):
            for name in total:
                for backward in window.sources.get(name, ()):
                    share = weight(rank, backward) / backward.scale / len(self._windows)
                    if share:
                        total[name] += share * backward.own[name].load()
                        norms[name] += abs(share) * backward.own[name].norm
        return total, norms

    def _store(self, values: _Values) -> dict[str, Stored | None]:
        stored: dict[str, Stored | None] = {}
        with open(self._path, "ab") as file:
            for name, array in values.items():
                digest, norm = hashlib.sha256(array.tobytes()).hexdigest(), float(numpy.linalg.norm(array))
                stored[name] = Stored(str(self._path), file.tell(), array.shape, "float64", digest, norm)
                file.write(array.tobytes())
        return stored

    def against(self, weight: Callable[[int, Backward], float], comparison: Comparison) -> Measure:
        """The synced gradient against one process that gives each micro-batch this weight."""
        total, norms = self._sum(weight)
        floor = parity.GRADIENT_FLOOR * math.hypot(*norms.values())
        reference = Trace((Step(self._store(total), norms={name: max(n, floor) for name, n in norms.items()}),))
        ranks = [Trace((Step(self._store(self._synced)),))]
        measure = parity.compare_gradients(ranks, reference, comparison, self._bound)[0]
        return dataclasses.replace(measure, step=self._windows[0].number)

    def fit(self) -> Fit:
        world, synced = len(self._windows), _flat(self._synced)
        mean = _flat(self._sum(lambda rank, backward: 1.0)[0])
        shares = (_factor(synced, mean),) * world
        measure = self.against(lambda rank, backward: shares[rank], Comparison.REPLAY)
        if not measure.holds and numpy.isfinite(mean).all():
            # A script that syncs by hand may weigh the ranks, for instance by their numbers of tokens.
            own = [_flat(self._sum(lambda rank, backward, r=r: float(rank == r))[0]) for r in range(world)]  # type: ignore[misc]
            weighed = tuple(map(float, numpy.linalg.lstsq(numpy.stack(own, 1), synced, rcond=None)[0]))
            second = self.against(lambda rank, backward: weighed[rank], Comparison.REPLAY)
            return Fit(second, weighed, None) if second.holds else Fit(measure, shares, None)
        final = _flat(self._final)
        factor = _factor(final, mean)
        constant = numpy.linalg.norm(final - factor * mean) <= 10 * self._bound * numpy.linalg.norm(final)
        return Fit(measure, shares, factor if constant else None)
