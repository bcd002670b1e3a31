"""Only the global batch counts, where ranks cut layers or sequences between them: one process gets the same gradient.

Such ranks share their samples, so there is nothing to deal again. But for the same reason, one process that runs the
script as it is has the very samples of the ranks. That shows parts that are put together wrongly, as with a bias
that every rank adds, or labels that are shifted within each part of a sequence.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from ...catalogue.entries.data import unequal_sample_weights
from ...catalogue.entries.other_strategies import cut_changes_the_gradient
from ...catalogue.entries.sync import gradient_norm_overcounted, update_depends_on_ranks
from ...core.events.experiments import FirstStep
from ...core.events.sharding import CrossedStages, Exchanged, Sharded
from ..evidence import Evidence, arrange
from ..finding import Finding, Limit, Verified
from ..measurements.agreement import agreement
from ..measurements.multipliers import is_an_average, near
from ..measurements.replay import LOW_PRECISION_BOUND, dot, factor_between
from ..measurements.replicas import SEQUENCE, replicas
from ..rule import Found, Needs, RuleGroup, rule
from .global_batch import has_a_loader
from .mean import verdict_on_the_mean

_MORE_EXACT = (gradient_norm_overcounted.BUG, unequal_sample_weights.BUG, update_depends_on_ranks.BUG)
_SAME = 1e-9  # sums of the same numbers in float64, in another order
_BOUND = 2e-3  # a cut layer adds in another order, and TF32 keeps ten bits


def is_cut(evidence: Evidence) -> bool:
    """The stages of a pipeline cannot run as one process, and flat shards have no sums by name."""
    grouped = replicas(evidence)
    sequences = any(each.dimensions >= SEQUENCE for each in evidence.of(Exchanged))
    sharded = bool(evidence.of(Sharded)) or bool(evidence.steps[0][0].began.pieces)
    shared = len(grouped.readers) == 1 or (sequences and not has_a_loader(evidence))  # or a batch can be dealt again
    return shared and not grouped.pipeline and not sharded


def _totals(evidence: Evidence) -> FirstStep:
    """Of all ranks, with each copy once."""
    firsts, grouped = evidence.of(FirstStep), replicas(evidence)
    weights, gradients, counted = defaultdict[str, float](float), defaultdict[str, float](float), set()
    for position, first in enumerate(firsts):
        for name, squares in first.weights.items():
            if grouped.label(position, name) not in counted:
                counted.add(grouped.label(position, name))
                weights[name] += squares
                gradients[name] += first.gradients.get(name, 0.0)
    total, squares = map(sum, zip(*{first.inputs for first in firsts}))
    return FirstStep((total, squares), any(first.drew_random_numbers for first in firsts), weights, gradients)


def _why_not_comparable(evidence: Evidence, single_process: Evidence | None) -> str:
    if (
        not single_process
        or not single_process.steps
        or not single_process.of(FirstStep)
        or not evidence.steps
        or not evidence.of(FirstStep)
    ):
        return "the script does not take a step as one process"
    ours, theirs = _totals(evidence), _totals(single_process)
    if ours.drew_random_numbers or theirs.drew_random_numbers:
        return "its forward draws random numbers"
    same_samples = all(math.isclose(a, b, rel_tol=_SAME, abs_tol=_SAME) for a, b in zip(ours.inputs, theirs.inputs))
    if not same_samples or len(evidence.steps[0][0].backwards) != len(single_process.steps[0][0].backwards):
        return "as one process, it has other samples"
    weights = [sum(each.weights.values()) for each in (ours, theirs)]
    return "" if math.isclose(*weights, rel_tol=_SAME) else "as one process, it starts from other weights"


@rule(RuleGroup.GLOBAL_BATCH, Needs.STEPS_OF_EVERY_RANK, superseded_by=_MORE_EXACT)
def whole_model_gives_the_same(evidence: Evidence) -> Iterator[Found]:
    if agreement(evidence).divergence or verdict_on_the_mean(evidence):
        return
    what = "whether the ranks' parts give the whole model's gradient, which takes one process"
    if not is_cut(evidence):
        if len(replicas(evidence).readers) < evidence.world:
            yield Limit(f"{what}: that cannot run a pipeline, or FSDP, or have the samples of several replicas")
        return
    job = evidence.job
    single_process = arrange(job.uncut) if job.uncut else None
    evidence = arrange(job.without_dropout) if job.without_dropout else evidence
    if (why := _why_not_comparable(evidence, single_process)) or not single_process:
        yield Limit(f"{what}: {job.why_no_single_process or why}")
        return
    ours, theirs, first = _totals(evidence).gradients, _totals(single_process).gradients, evidence.steps[0][0]
    if ours.keys() != theirs.keys():
        ours, theirs = {"": sum(ours.values())}, {"": sum(theirs.values())}
    whole = math.sqrt(sum(theirs.values()))
    ratio = math.sqrt(sum(ours.values())) / whole if whole else 1.0
    meant = near(ratio * evidence.world, 1) and not is_an_average(evidence.steps[0])  # the mean of the ranks' sums
    errors = {name: abs(math.sqrt(ours[name]) / (ratio if meant else 1) - math.sqrt(theirs[name])) for name in ours}
    error, low_precision = math.hypot(*errors.values()) / whole if whole else 0.0, first.began.low_precision
    bound = (
        LOW_PRECISION_BOUND if low_precision or any(each.low_precision for each in evidence.of(FirstStep)) else _BOUND
    )
    if error <= bound:
        yield Verified("the first gradient has the norms that one process gets from the whole model", error, bound)
        return
    summary = (
        f"the first gradient differs from that of one process on the same samples and weights (by {error:.2g} or more)"
    )
    names = tuple(filter(None, sorted(errors, key=errors.__getitem__, reverse=True)))
    line = first.backwards[0].loss_location if first.backwards else None
    yield Finding(
        cut_changes_the_gradient.BUG, summary, "has a loss whose gradient changes with the cut", line, 1, names
    )


@rule(RuleGroup.GLOBAL_BATCH)
def stages_pass_the_gradient_on(evidence: Evidence) -> Iterator[Found]:
    """The backward from an activation must start with the gradient that the next stage computed for it."""
    computed = defaultdict(list)
    for crossed in evidence.of(CrossedStages):
        if crossed.computed and crossed.gradient.norm:
            computed[crossed.activation].append(crossed.gradient.load().astype(float))
    errors = []
    for crossed in evidence.of(CrossedStages) if replicas(evidence).pipeline else ():
        if crossed.computed or crossed.activation not in computed or not crossed.gradient.norm:
            continue
        used, parts = crossed.gradient.load().astype(float), computed[crossed.activation]
        # It may be scaled on the way, and be one of the parts that several ranks have computed, or their sum.
        rests = [used - factor_between(used, wanted) * wanted for wanted in (*parts, sum(parts))]
        errors.append(min(math.sqrt(dot(rest, rest)) for rest in rests) / crossed.gradient.norm)
        if errors[-1] > LOW_PRECISION_BOUND:
            size = f"relative difference {errors[-1]:.2g}"
            summary = f"a stage gets another gradient than the next one computed for its output ({size})"
            advice = "Run each stage's backwards in the order in which the next stage sends its gradients."
            yield Finding(
                cut_changes_the_gradient.BUG, summary, "starts a backward with it", crossed.location, advice=advice
            )
            return
    if errors:
        yield Verified(
            "each stage's backward starts with the gradient of its own output", max(errors), LOW_PRECISION_BOUND
        )
