"""Decisions that each rank takes from a metric of its own, and the frameworks' own warnings about ranks."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator

from ...catalogue.entries.sync import rank_local_learning_rate, rank_local_metric
from ...core.events.decisions import FrameworkWarned, MetricRead
from ..evidence import Evidence
from ..finding import Finding, Limit
from ..rule import Found, Needs, RuleGroup, rule

# Ranks that each evaluate the whole set may round differently. Different samples move a mean by far more.
_SAME_METRIC = 1e-4
_MOST_WARNINGS = 3  # they stand among what was not checked, and must not crowd that out


def _readings(evidence: Evidence) -> dict[tuple[object, ...], list[tuple[int, MetricRead]]]:
    """For each decision, the step and the value of every rank that took it."""
    decisions: dict[tuple[object, ...], list[tuple[int, MetricRead]]] = {}
    for trace in evidence.traces:
        seen: Counter[object] = Counter()
        for moment in trace.moments:
            if isinstance(read := moment.event, MetricRead):
                key = moment.step, read.reader, read.name, read.location
                seen[key] += 1
                decisions.setdefault((*key, seen[key]), []).append((moment.step, read))
    return decisions


@rule(RuleGroup.SCHEDULE, Needs.A_RANK, superseded_by=(rank_local_learning_rate.BUG,))
def decided_by_a_local_metric(evidence: Evidence) -> Iterator[Found]:
    for readings in _readings(evidence).values():
        step, read = readings[0]
        values = [each.value for _, each in readings if not math.isnan(each.value)]
        if values and not math.isclose(min(values), max(values), rel_tol=_SAME_METRIC):
            summary = (
                f"{read.reader} decides by {read.name or 'a metric'}, which differs between ranks after optimizer "
                f"step {step} (from {min(values):.5g} to {max(values):.5g})"
            )
            advice = ""
            if read.framework == "Lightning":
                advice = f"Log it for all ranks together: self.log({read.name!r}, value, sync_dist=True)."
            detail = f"gives {read.reader} each rank's own value"
            yield Finding(rank_local_metric.BUG, summary, detail, read.location, step, advice=advice, warning=True)
            return


@rule(RuleGroup.SCOPE, Needs.A_RANK)
def frameworks_warned(evidence: Evidence) -> Iterator[Found]:
    distinct: dict[str, FrameworkWarned] = {}
    for warned in evidence.of(FrameworkWarned):
        # One warning comes for each rank, or for each name that it quotes.
        distinct.setdefault(re.sub(r"\d+|'\S*'", "", warned.text), warned)
    for warned in list(distinct.values())[:_MOST_WARNINGS]:
        yield Limit(f"{warned.framework} warned: {warned.text}")
