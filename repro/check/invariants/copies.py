"""Copies agree: what ranks held alike stays alike, be it weights, a loss scale, a teacher or a constant buffer."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

from ...catalogue.entries.ddp import delayed_all_reduce_race
from ...catalogue.entries.sync import buffers_differ_at_start, rank_local_buffer, rank_local_update
from ...core import parity
from ...core.events.model import BufferInLoss, BuffersChanged, BuffersHeld, CommHookRegistered, WeightsUsed, Wrapped
from ...core.events.sharding import Exchanged
from ...core.text import some
from ...core.trace import Step, Trace
from ..causes import divergence as causes
from ..evidence import Evidence, agree_on
from ..finding import Doubt, Finding, Gap, Verified
from ..measurements.agreement import Apart, Divergence, agreement, by_label, readable, with_names
from ..measurements.replicas import one_rank_of_each, replicas
from ..rule import Found, Needs, RuleGroup, rule
from ..wholes import copies_of


def _may_be_shards(evidence: Evidence, found: Divergence) -> bool:
    """In a model that is cut by hand, shards that start at zero look like copies."""
    by_hand = any(not each.by_dtensor and each.peer is None for each in evidence.of(Exchanged))
    first = evidence.steps[0][found.windows[0].position].step.before
    zeros = all(name in first and not first[name].norm for name in found.difference.parameters)
    return by_hand and replicas(evidence).split and found.how is Apart.IN_GRADIENTS and zeros


def _judge(evidence: Evidence, found: Divergence) -> Found:
    seen = parity.describe(found.difference)
    if found.how is Apart.FOR_A_WHILE:
        return Gap(f"{seen}, but their weights are made equal again, as in local SGD", Doubt.LOCAL_SGD)
    if _may_be_shards(evidence, found):
        names = some(found.difference.parameters)
        return Gap(f"{names}: they start at zero and then differ, as shards may and copies may not")
    cause = causes.of(evidence, found)
    if cause.bug is rank_local_update.BUG and found.how is Apart.IN_GRADIENTS and evidence.of(CommHookRegistered):
        return Gap(f"{seen}, which the script's communication hook may intend", Doubt.HOOK_LEAVES_RANKS_APART)
    step = found.difference.step
    summaries = {
        Apart.NOT_FINITE: f"training is not finite from optimizer step {step}",
        Apart.IN_LOSS_SCALE: f"ranks use different loss scales from optimizer step {step} ({found.difference.detail})",
    }
    return cause.behind(found.difference, summaries.get(found.how, ""))


@rule(RuleGroup.AGREEMENT)
def copies_agree(evidence: Evidence) -> Iterator[Found]:
    agreed = agreement(evidence)
    yield from agreed.measures
    if agreed.divergence:
        yield _judge(evidence, agreed.divergence)
    elif agreed.measures and len(evidence.traces) > 1:
        held = "weights" if agreed.reduced_in_the_step else "gradients and weights"
        yield Verified.by(f"wherever ranks hold copies, they hold the same {held}, at every step", agreed.measures)


@rule(RuleGroup.AGREEMENT, Needs.STEPS_OF_EVERY_RANK)
def copies_agree_after_the_steps(evidence: Evidence) -> Iterator[Found]:
    """Where all ranks evaluate, and at the end. There, a rank may have loaded other weights only to save them."""
    if agreement(evidence).divergence or evidence.after_join:
        return
    uses = defaultdict(list)
    for position, trace in enumerate(evidence.traces):
        for moment in trace.moments:
            if isinstance(used := moment.event, WeightsUsed):
                shards = copies_of(trace)
                whole = {name: held for name, held in readable(evidence, used.weights).items() if name not in shards}
                last = trace.steps[moment.step - 1].after
                changed = any(name in last and last[name].digest != held.digest for name, held in whole.items())
                step = Step({}, after=by_label(evidence, position, whole))
                uses[moment.step, used.location, used.at_the_end].append((position, step, changed))
    for (steps, line, at_the_end), ranks in uses.items():
        latest = {position: (step, changed) for position, step, changed in ranks}
        seen = parity.compare_ranks([Trace((step,)) for step, _ in latest.values()])[-1]
        if len(latest) == len(evidence.traces) and not seen.holds:
            where = "when the script ends" if at_the_end else "in an evaluation"
            summary = f"ranks hold different weights {where}, after step {steps} (relative difference {seen.error:.2g})"
            finding = causes.changed_after_a_step(evidence, line).behind(with_names(seen), summary)
            on_some = not all(changed for _, changed in latest.values())
            yield dataclasses.replace(finding, step=steps, warning=at_the_end and on_some)
            return


@rule(RuleGroup.AGREEMENT)
def delayed_copies_agree(evidence: Evidence) -> Iterator[Found]:
    """DDP's delayed all-reduce is a race, so a run in which it did not strike proves nothing."""
    wrap = next((wrap for wrap in evidence.of(Wrapped) if wrap.delayed), None)
    if not wrap:
        return
    bug = delayed_all_reduce_race.BUG
    for windows in evidence.steps:
        gradients, number = [window.step.gradients for window in windows], windows[0].number
        names = tuple(name for name in wrap.delayed if not windows[0].step.skipped and not agree_on(name, gradients))
        if names:
            summary = f"ranks hold different gradients at optimizer step {number}"
            yield Finding(bug, summary, "builds DDP with a delayed all-reduce", wrap.location, number, names)
            return
    yield Gap(f"{some(wrap.delayed)}: nothing waits for their delayed all-reduce, so any step may meet {bug.id}")


def _constant_and_apart(evidence: Evidence, integers: bool) -> tuple[str, ...]:
    held = evidence.of(BuffersHeld)
    if len(held) < len(evidence.traces) or len(evidence.steps) < 2:  # one step cannot show that they are constant
        return ()
    changing = {name for seen in evidence.of(BuffersChanged) for name in seen.changed}
    by_rank, apart = [seen.integers if integers else seen.floats for seen in held], []
    for name in by_rank[0].keys() - changing:
        digests = {buffers[name].digest for buffers in by_rank if name in buffers}
        same_size = len({seen.sizes.get(name) for seen in held}) == 1  # a cache grows with a rank's own inputs
        if same_size and len(digests) > 1 and not agree_on(name, by_rank):
            apart.append(name)
    return tuple(sorted(apart))


@rule(RuleGroup.AGREEMENT, Needs.STEPS_OF_EVERY_RANK)
def buffers_agree(evidence: Evidence) -> Iterator[Found]:
    """Two kinds are only warnings. Integers may be a rank's own labels, and a queue may be its own negatives."""
    evidence = one_rank_of_each(evidence)
    last, detail = evidence.steps[0][0].last, "runs the model that holds them"
    line, trained = last.feed.location if last else None, set[str]()
    in_loss = {seen.name for seen in evidence.of(BufferInLoss)}
    for same in zip(*(trace.of(BuffersChanged) for trace in evidence.traces)):
        trained |= {name for name in in_loss - trained if not agree_on(name, (seen.changed for seen in same))}
    if trained:
        summary = f"the loss depends on buffers that each rank updates from its own samples ({some(sorted(trained))})"
        yield Finding(rank_local_buffer.BUG, summary, detail, line, 1, tuple(sorted(trained)), warning=True)
    for integers in (False, True):
        if apart := _constant_and_apart(evidence, integers):
            summary = f"ranks hold different values in buffers that training does not change ({some(apart)})"
            warning = integers or replicas(evidence).split  # they may belong to a rank's own experts
            yield Finding(buffers_differ_at_start.BUG, summary, detail, line, 1, apart, warning=warning)
