"""Only the global batch counts: dealing the same samples to other ranks or micro-batches leaves the gradient alone.

It is measured in two ways. The autograd graph shows what each sample or token weighs, at every step. And one batch is
dealt again, which also shows what no graph does. That includes what people accept, such as negatives from the rank's
own batch, so there it is a finding only where the script plainly meant the global batch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...catalogue.entries.data import loss_depends_on_split, unequal_sample_weights
from ...core.events.backward import GatherInLoss, TrainerSeen
from ...core.events.data import PassBegan
from ...core.outcome import Comparison
from ..causes.wrong_mean import layers_cut_across_samples
from ..evidence import Evidence
from ..finding import Doubt, Finding, Gap, Limit, Verified
from ..measurements.agreement import agreement
from ..measurements.fits import FittedStep, fits, replay
from ..measurements.redeal import Dealt, dealt_again
from ..measurements.replay import When, evenly
from ..measurements.replicas import replicas
from ..measurements.weights import Item, Peers, WeighedStep, uneven, uneven_between_ranks, weighed_steps
from ..rule import Found, Needs, RuleGroup, rule
from .mean import verdict_on_the_mean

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
    replayed = replay(evidence, step)
    seen = replayed.total(step.fit.when or When.AT_THE_STEP)
    if light.weight > _NEGLIGIBLE * heavy.weight:
        even = len(items) / sum(1 / item.weight for item in items)
        corrections = {item.backward: even / item.weight for item in items}
        measure = replayed.against(
            seen, lambda rank, backward: step.fit.shares[rank] * corrections.get(backward, 1.0), Comparison.LARGE_BATCH
        )
        places = f"on rank {heavy.rank} as on rank {light.rank}"
        if heavy.rank == light.rank:
            places = f"in micro-batch {heavy.position} as in micro-batch {light.position}"
        detail = f"makes a sample or token weigh {heavy.weight / light.weight:.3g} times as much {places}"
    else:
        measure = replayed.against(seen, evenly, Comparison.LARGE_BATCH)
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


def _unequal_between_ranks(evidence: Evidence) -> Iterator[Found]:
    for weighed in weighed_steps(evidence):
        items = next(filter(uneven_between_ranks, weighed.groups), None)
        if items:
            began = weighed.step.fed[0].began
            by_hand = next(iter(began.collectives.values()), began.location) if weighed.step.fit.weighs_ranks else None
            yield from _report(evidence, weighed.step, items, by_hand or _line_of_term(evidence, items[0]))
            return


def _drifts(weighed: WeighedStep) -> bool:
    """Whether the weights differ between micro-batches of one size, and only there."""
    groups = weighed.groups
    sizes = {backward.feed.rows for backward in weighed.step.fed[-1].micro_batches}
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


def _unequal_between_micro_batches(evidence: Evidence) -> Iterator[Found]:
    steps = weighed_steps(evidence)
    drifting = list(filter(_drifts, steps))
    if len(drifting) > len(steps) / 2 and _follows_the_data(drifting):
        items = drifting[0].groups[0]
        yield from _report(evidence, drifting[0].step, items, items[0].backward.loss_location)


def _split_matters(evidence: Evidence, dealt: Dealt) -> Finding:
    summary = (
        f"the same samples give another gradient when other ranks get them (relative difference {dealt.error:.2g})"
    )
    bug, layer, gathers = loss_depends_on_split.BUG, dealt.layer, evidence.of(GatherInLoss)
    if layer and (cut := layers_cut_across_samples(evidence, layer.location)):
        return Finding(bug, summary, cut.detail, cut.location, advice=cut.advice)
    if layer and layer.exchanged and not replicas(evidence).split:
        detail = f"calls {layer.kind}, whose output depends on the split although it takes values from all ranks"
        advice = (
            "Combine the ranks' sums and counts, not their means or variances, and mind the order of gathered rows."
        )
        return Finding(bug, summary, detail, layer.location, advice=advice)
    if gathers and not layer:
        detail = "gathers from all ranks, and yet the loss depends on which rank has a sample"
        advice = (
            "Check the labels and masks against the rows of the gathered tensor: it holds each rank's block in turn."
        )
        return Finding(bug, summary, detail, gathers[0].location, advice=advice)
    if layer:
        detail = (
            f"calls {layer.kind}, the first layer in which a sample's value depends on the rest of its rank's batch"
        )
        return Finding(bug, summary, detail, layer.location, warning=True)
    line = next((backward.loss_location for window in evidence.steps[0] for backward in window.backwards), None)
    return Finding(bug, summary, "has a loss in which a sample's part depends on its rank's batch", line, warning=True)


def _unread(evidence: Evidence) -> Iterator[Found]:
    """What the graph does not show of the weights."""
    steps = weighed_steps(evidence)
    if any(weighed.doubtful for weighed in steps):
        yield Gap(
            "the weight of each sample: a mean in the loss is multiplied by a number that differs between ranks. "
            "That is right for an adaptive or random weight, and wrong if it stands for a rank's own count",
            Doubt.RANK_LOCAL_LOSS_WEIGHT,
        )
    readable = sum(weighed.readable for weighed in steps)
    losses = [backward.loss for weighed in steps for backward in weighed.step.fed[-1].micro_batches]
    if steps and not readable and len(replicas(evidence).models) > 1:
        yield Gap(
            "the weight of each sample: the loss is no sum or mean over samples that can be read", Doubt.LOSS_UNREADABLE
        )
    elif readable < len(steps) or any(loss.coupled for loss in losses):
        yield Limit("the weight of each sample in the part of the loss that is no sum or mean over samples")


def has_a_loader(evidence: Evidence) -> bool:
    """One with indices, and several replicas to deal them to."""
    fed = {backward.feed.loader for window in evidence.on_rank(0) for backward in window.backwards}
    indexed = any(began.loader in fed and not began.iterable for began in evidence.of(PassBegan))
    return indexed and len(replicas(evidence).readers) > 1


@rule(RuleGroup.GLOBAL_BATCH, Needs.STEPS_OF_EVERY_RANK)
def only_the_global_batch_counts(evidence: Evidence) -> Iterator[Found]:
    clipped_early = any(isinstance(found, Finding) for found in verdict_on_the_mean(evidence))
    if clipped_early and any(step.fit.weighs_ranks for step in fits(evidence).steps):
        return  # each rank's clip weighs its samples
    unequal = list(_unequal_between_ranks(evidence)) or list(_unequal_between_micro_batches(evidence))
    dealt = dealt_again(evidence)
    if unequal:
        yield from unequal
    elif isinstance(dealt, str):
        yield from _unread(evidence)
    elif dealt.holds:
        yield Verified("giving the same samples to other ranks leaves the gradient as it was", dealt.error, dealt.bound)
    elif not verdict_on_the_mean(evidence) and not agreement(evidence).divergence:  # which would explain it
        yield _split_matters(evidence, dealt)
        yield from _unread(evidence)
