"""Whether every sample or token weighs the same, as it does in one large batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...catalogue.entries import unequal_sample_weights
from ...core.events.backward import TrainerSeen
from ...core.outcome import Comparison
from ..derived.agreement import agreement
from ..derived.fits import FittedStep, fits, replay
from ..derived.weights import Item, Peers, WeighedStep, uneven, uneven_between_ranks, weighed_steps
from ..evidence import Evidence
from ..finding import Doubt, Finding, Gap, Limit
from ..replay import evenly
from ..rule import Found, Needs, Topic, rule

_NEGLIGIBLE = 1e-6  # of the heaviest weight: what a least-squares fit leaves of a share that is truly zero
_RATIO_DIGITS = 2  # ratios within 1% are the same, like weights


def _weight(item: Item) -> float:
    return item.weight


def _advice(evidence: Evidence, item: Item) -> str:
    """In the Trainer's own terms, where one runs. Otherwise the catalogue's."""
    for trainer in evidence.of(TrainerSeen):
        if trainer.counts and not trainer.averages_tokens and not item.term.mean:
            return "Set average_tokens_across_devices=True in the TrainingArguments."
        flag = "" if trainer.averages_tokens else " Also set average_tokens_across_devices=True."
        if item.term.mean and not trainer.own_loss:
            return (
                f"Give the Trainer a compute_loss_func that sums the loss and divides it by num_items_in_batch.{flag}"
            )
        if item.term.mean:
            return (
                "Sum the loss and divide it by num_items_in_batch, in a compute_loss_func. A compute_loss of your own "
                f"must also multiply it by the number of processes.{flag}"
            )
    return ""


def _report(evidence: Evidence, step: FittedStep, items: Peers, location: str | None) -> Iterator[Found]:
    """The finding, and how far the gradient is from one in which these items weigh the same."""
    light, heavy = min(items, key=_weight), max(items, key=_weight)
    if light.weight > _NEGLIGIBLE * heavy.weight:
        even = len(items) / sum(1 / item.weight for item in items)
        corrections = {item.backward: even / item.weight for item in items}
        measure = replay(evidence, step.windows).against(
            lambda rank, backward: step.fit.shares[rank] * corrections.get(backward, 1.0), Comparison.LARGE_BATCH
        )
        places = f"on rank {heavy.rank} as on rank {light.rank}"
        if heavy.rank == light.rank:
            places = f"in micro-batch {heavy.position} as in micro-batch {light.position}"
        detail = f"makes a sample or token weigh {heavy.weight / light.weight:.3g} times as much {places}"
    else:
        measure = replay(evidence, step.windows).against(evenly, Comparison.LARGE_BATCH)
        detail = f"steps on a gradient that leaves out the samples of rank {light.rank}"
    summary = f"gradients differ from one process on the same samples from optimizer step {measure.step}"
    if not measure.holds and len(heavy.backward.loss.terms) == 1:  # with more terms, the correction is not exact
        summary += f" (relative difference {measure.error:.2g})"
    yield Finding(
        unequal_sample_weights.BUG,
        summary,
        detail,
        location,
        measure.step,
        measure.parameters,
        advice=_advice(evidence, heavy),
    )
    yield measure


def _line_of_term(evidence: Evidence, item: Item) -> str | None:
    """Only the run's first loss knows its lines."""
    index = list(map(id, item.backward.loss.terms)).index(id(item.term))
    for backward in evidence.steps[0][item.rank].backwards:
        terms = backward.loss.terms
        if backward.location == item.backward.location and index < len(terms) and terms[index].location:
            return terms[index].location
    return item.backward.location


@rule(Topic.SAMPLE_WEIGHTS, Needs.STEPS_OF_EVERY_RANK)
def unequal_between_ranks(evidence: Evidence) -> Iterator[Found]:
    for weighed in weighed_steps(evidence):
        items = next(filter(uneven_between_ranks, weighed.groups), None)
        if items:
            began = weighed.step.windows[0].began
            by_hand = next(iter(began.collectives.values()), began.location) if weighed.step.fit.weighs_ranks else None
            yield from _report(evidence, weighed.step, items, by_hand or _line_of_term(evidence, items[0]))
            return


def _drifts(weighed: WeighedStep) -> bool:
    """Whether the weights differ between micro-batches of one size, and only there."""
    groups = weighed.groups
    sizes = {backward.feed.rows for backward in weighed.step.windows[0].micro_batches}
    return bool(groups) and len(sizes) == 1 and all(map(uneven, groups)) and not any(map(uneven_between_ranks, groups))


def _follows_the_data(drifting: Sequence[WeighedStep]) -> bool:
    """Such weights go up and down. Fixed weights for tasks, and a slow ramp, are on purpose."""
    ratios, rounded, counts_vary = [], set(), True
    for weighed in drifting:
        items = weighed.groups[0]
        counts_vary = counts_vary and len({item.term.count for item in items}) > 1
        if items[0].weight:
            ratios.append(max(items, key=lambda item: item.position).weight / items[0].weight)
            rounded.add(round(ratios[-1], _RATIO_DIGITS))
    return len(rounded) > 1 and (counts_vary or min(ratios) < 1 < max(ratios))


@rule(Topic.SAMPLE_WEIGHTS, Needs.STEPS_OF_EVERY_RANK)
def unequal_between_micro_batches(evidence: Evidence) -> Iterator[Found]:
    steps = weighed_steps(evidence)
    drifting = list(filter(_drifts, steps))
    if fits(evidence).complete and len(drifting) > len(steps) / 2 and _follows_the_data(drifting):
        items = drifting[0].groups[0]
        yield from _report(evidence, drifting[0].step, items, items[0].backward.loss_location)


def _has_coupled_loss(evidence: Evidence) -> bool:
    for window in evidence.on_rank(0)[: agreement(evidence).steps]:
        for backward in window.micro_batches:
            if backward.loss.coupled:
                return True
    return False


@rule(Topic.SAMPLE_WEIGHTS, Needs.STEPS_OF_EVERY_RANK)
def weights_unreadable(evidence: Evidence) -> Iterator[Found]:
    steps = weighed_steps(evidence)
    if any(weighed.doubtful for weighed in steps):
        yield Gap(
            "the weight of each sample: a mean in the loss is multiplied by a number that differs between ranks. "
            "That is right for an adaptive or random weight, and wrong if it stands for a rank's own count",
            Doubt.RANK_LOCAL_LOSS_WEIGHT,
        )
    if not fits(evidence).complete:
        return
    readable = sum(weighed.readable for weighed in steps)
    if steps and not readable:
        yield Gap(
            "the weight of each sample: the loss is no sum or mean over samples that can be read", Doubt.LOSS_UNREADABLE
        )
    elif readable < len(steps) or _has_coupled_loss(evidence):
        yield Limit("the weight of each sample in the part of the loss that is no sum or mean over samples")
