"""When further launches on made-up gradients are needed (see ``probes.trial``), and what they show."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from ...core.events.experiments import MadeUp, TrialEnded, TrialStep
from ...core.events.sharding import Sharded
from ...core.events.updates import OwnOptimizer
from ...core.trace import Step
from ..evidence import Evidence, derived
from ..watched import WatchedJob
from ..wholes import copies_of
from .agreement import agreement
from .fits import FittedStep, fits
from .multipliers import counted, near
from .replicas import replicas

# The script's arithmetic comes on top of the sync's rounding.
_BOUND = 1e-3


@dataclass(frozen=True)
class Taken:
    """One step of a trial on every rank."""

    reports: tuple[TrialStep, ...]
    steps: tuple[Step, ...]
    ends: tuple[TrialEnded, ...] = ()

    @property
    def kind(self) -> MadeUp:
        return self.reports[0].kind

    def gradients(self) -> dict[Any, Any]:
        return _added([{name: held.load() for name, held in step.gradients.items() if held} for step in self.steps])

    def second_halves(self) -> dict[Any, Any]:
        return _added([{name: held.load() for name, held in end.second_halves.items()} for end in self.ends])

    def updates(self, each_once: bool = False) -> dict[Any, Any]:
        """Added up over the ranks. With ``each_once``, copies count once, so that shards add up to the whole."""
        moves, seen = [], set[tuple[str, str]]()
        for step in self.steps:
            names = [name for name in step.gradients if not each_once or (name, step.before[name].digest) not in seen]
            seen.update((name, step.before[name].digest) for name in names)
            moves.append({name: step.after[name].load().astype(float) - step.before[name].load() for name in names})
        return _added(moves)

    def norm(self, labels: Sequence[Sequence[str]] = ()) -> float:
        """Of the whole gradient, exactly. Tensors with the same bits are copies, unless their ``labels`` differ."""
        norms = {}
        for position, (report, step) in enumerate(zip(self.reports, self.steps)):
            names = labels[position] if labels else step.gradients
            for name, held, norm in zip(names, step.gradients.values(), report.norms):
                norms[name, held and held.digest] = norm
        return math.hypot(*norms.values())


def _added(by_rank: Sequence[Mapping[str, Any]]) -> dict[Any, Any]:
    total: dict[Any, Any] = {}
    for tensors in by_rank:
        for name, values in tensors.items():
            total[name, len(values)] = total.get((name, len(values)), 0.0) + values.astype(float)
    return total


def size(tensors: Mapping[Any, Any]) -> float:
    return math.hypot(*map(numpy.linalg.norm, tensors.values()))


def change(seen: Mapping[Any, Any], wanted: Mapping[Any, Any], times: float = 1.0) -> float:
    apart = size({key: seen.get(key, 0.0) - times * wanted.get(key, 0.0) for key in {*seen, *wanted}})
    return apart and apart / max(size(seen), times * size(wanted))


def of_kind(steps: Sequence[Taken], kind: MadeUp) -> list[Taken]:
    return [step for step in steps if step.kind is kind]


def steps_by_optimizer(job: WatchedJob | None) -> list[list[Taken]]:
    """In the order of their first steps. Those that a scaler skipped are left out."""
    traces = [rank.trace for rank in job.ranks] if job else []
    found: dict[tuple[str, ...], list[Taken]] = {}
    by_rank = [zip(trace.of(TrialStep), trace.steps, trace.of(TrialEnded)) for trace in traces]
    for same in zip(*by_rank):
        step = Taken(*zip(*same))
        if not step.steps[0].skipped and all(math.isfinite(norm) for each in step.reports for norm in each.norms):
            found.setdefault(tuple(step.steps[0].gradients), []).append(step)
    return list(found.values())


def labels_by_optimizer(evidence: Evidence) -> list[list[list[str]]]:
    """In the same order: for each rank, the labels of the optimizer's tensors, which a trial knows by position."""
    firsts = {tuple(windows[0].step.gradients): windows for windows in reversed(evidence.steps)}
    label = replicas(evidence).label
    in_order = sorted(firsts.values(), key=lambda windows: windows[0].number)
    return [[[label(each.position, name) for name in each.step.gradients] for each in windows] for windows in in_order]


def bound(evidence: Evidence) -> float:
    """Wider where the comparison with the mean was."""
    return max([_BOUND, *(step.fit.measure.bound for step in fits(evidence).steps[:1])])


def _scaled_by_the_script(step: FittedStep) -> bool:
    """By one factor, which neither torch's clipping nor the number of micro-batches explains."""
    fit, first = step.fit, step.windows[0]
    if first.began.pieces:  # DeepSpeed and FSDP1 clip by themselves, and a clip of the script's needs a sum
        return bool(step.fed[0].began.sums) and not near(fit.applied or 0, 1)
    if any(clip.given_norm and clip.by_the_script for clip in first.clips):
        return True
    if fit.factor is None:  # the replicas are weighed
        return False
    return not (near(fit.factor, 1) or near(fit.factor * (counted(step.fed) or 0), 1))


@derived
def edited_step(evidence: Evidence) -> FittedStep | None:
    """The first at which the optimizer got something else than the mean, or what torch's clipping leaves of it."""
    return next((step for step in fits(evidence).steps if step.fit.edited or _scaled_by_the_script(step)), None)


@derived
def own_update(evidence: Evidence) -> OwnOptimizer | None:
    """An optimizer whose update is in question: it reduces the gradients itself, or it has only a slice of each."""
    sliced = bool(copies_of(evidence.traces[0]))
    if not sliced and not agreement(evidence).reduced_in_the_step:
        return None
    own = next(filter(None, (window.began.own_optimizer for window in evidence.on_rank(0))), None)
    return own or (None if sliced else OwnOptimizer("the optimizer", evidence.steps[0][0].began.location))


def on_flat_shards(evidence: Evidence) -> OwnOptimizer | None:
    """An optimizer that is not torch's and holds them. It cannot know where a layer begins, or ends."""
    began = evidence.steps[0][0].began
    return began.own_optimizer if began.pieces and began.own_optimizer and began.own_optimizer.flat else None


@derived
def clips_by_the_script(evidence: Evidence) -> bool:
    return any(clip.by_the_script for window in evidence.on_rank(0) for clip in window.clips)


def is_sharded(evidence: Evidence) -> bool:
    pooled = any(window.began.pieces for window in evidence.steps[0])
    return pooled or replicas(evidence).split or bool(evidence.of(Sharded))


def can_shift(evidence: Evidence) -> bool:
    """Every replica must have a copy of each tensor. An expert's gradient has none to be moved to."""
    grouped = replicas(evidence)
    held = [{label for position in ranks for label in grouped.labels[position].values()} for ranks in grouped.models]
    return len(held) > 1 and all(labels == held[0] for labels in held)


def plan(evidence: Evidence) -> dict[str, Any]:
    """For the ranks. Two plain rounds show the noise. Over the replicas, the shifts add up to zero."""
    grouped, positions = replicas(evidence), range(len(evidence.traces))
    paired = len(grouped.models) // 2 * 2 if can_shift(evidence) else 0
    rounds = [MadeUp.PLAIN, MadeUp.SHIFTED if paired else MadeUp.PLAIN, MadeUp.PLAIN]
    if on_flat_shards(evidence):
        rounds.append(MadeUp.HALVED)
    if is_sharded(evidence) and edited_step(evidence):
        rounds.append(MadeUp.UNEVEN)
    models = [grouped.model_of[position] for position in positions]
    return {
        "rounds": [kind.name for kind in rounds],
        "shifts": [(-1) ** model if model < paired else 0 for model in models],
        "stages": [grouped.stages.get(each, 0) for each in positions],
    }


def steps_for(evidence: Evidence, rounds: int) -> int:
    """How many optimizer steps a launch takes. It allows for those that a scaler skips at first."""
    windows = evidence.on_rank(0)
    kinds = len({tuple(window.step.gradients) for window in windows})
    return rounds * kinds + sum(window.step.skipped for window in windows)
