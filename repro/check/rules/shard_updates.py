"""Whether the shards start and move as the parts of one whole tensor do."""

from __future__ import annotations

from collections.abc import Iterator

from ...catalogue.entries import shard_local_update, shards_start_alike
from ...core.events.sharding import ShardsAtStart, ShardsUpdated
from ...core.text import some
from ..derived.agreement import agreement
from ..derived.fits import fits
from ..derived.shard_updates import BOUND, updates_compared
from ..evidence import Evidence
from ..finding import Doubt, Finding, Gap, Verified
from ..rule import Found, Needs, Topic, rule
from ..wholes import copies_of


@rule(Topic.STRATEGY, Needs.STEPS_OF_EVERY_RANK)
def shards_repeat_each_other(evidence: Evidence) -> Iterator[Found]:
    """Only a warning where it holds of some matrices alone, which may be tiled on purpose, as copied experts are."""
    starts = {}
    for rank, trace in zip(evidence.job.ranks, evidence.traces):
        starts[rank.number] = next((start.shards for start in trace.of(ShardsAtStart)), {})
    copies, compared, alike = copies_of(evidence.traces[0]), [], []
    for name in starts[evidence.job.ranks[0].number]:
        shards = [starts[rank][name] for rank in copies[name] if name in starts[rank]]
        if len(shards) > 1:
            compared.append(name)
        if len({shard.digest for shard in shards}) < len(shards):
            alike.append(name)
    if alike:
        summary = f"the shards of {len(alike)} of {len(compared)} matrices start as copies of each other"
        detail, line = "is given weights whose rows repeat from rank to rank", evidence.steps[0][0].began.built
        yield Finding(shards_start_alike.BUG, summary, detail, line, 1, tuple(alike), warning=alike != compared)


@rule(Topic.UPDATES, Needs.STEPS_OF_EVERY_RANK)
def updates_of_shards(evidence: Evidence) -> Iterator[Found]:
    """torch's own optimizers work through DTensor, which gives the whole tensor's result."""
    reports = evidence.of(ShardsUpdated)
    if not reports or agreement(evidence).parting or not fits(evidence).complete:
        return
    compared = updates_compared(evidence)
    differing = next((update for update in compared if not update.error <= BOUND), None)
    unproven = sorted({report.optimizer for report in reports} - {update.optimizer for update in compared})
    if differing:
        size = f"relative difference {differing.error:.2g}"
        same_step = [report for report in reports if report.number == differing.number]
        # Noise, 16 bits or another order of sums can each be magnified into such a difference.
        if all(report.silent and not report.random for report in same_step) and not differing.rounded:
            summary = f"weights move otherwise than in one process from optimizer step {differing.number} ({size})"
            detail = "updates each shard without the others, by a rule that is not element by element"
            line = same_step[0].location or evidence.steps[differing.number - 1][0].began.built
            yield Finding(shard_local_update.BUG, summary, detail, line, differing.number, differing.parameters)
        else:
            text = f"one process: {differing.optimizer} makes another update of whole tensors than of shards ({size})"
            yield Gap(text, Doubt.SHARD_UPDATE_UNPROVEN)
    elif unproven:
        text = f"what {some(unproven)} makes of each shard: one process could not repeat a step that moves the weights"
        yield Gap(text, Doubt.SHARD_UPDATE_UNPROVEN)
    else:
        worst = max(update.error for update in compared)
        yield Verified("the optimizer moves the shards as it moves whole tensors in one process", worst, BOUND)
