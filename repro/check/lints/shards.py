"""Whether the shards start as the parts of one random tensor do."""

from __future__ import annotations

from collections.abc import Iterator

from ...catalogue.entries.fsdp import shards_start_alike
from ...core.events.sharding import ShardsAtStart
from ..evidence import Evidence
from ..finding import Finding
from ..rule import Found, Needs, RuleGroup, rule
from ..wholes import copies_of


@rule(RuleGroup.UPDATES, Needs.STEPS_OF_EVERY_RANK)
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
