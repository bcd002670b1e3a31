"""The rules for FSDP2, Join and DDP's options: each speaks on its fault, and not on the nearest evidence without it."""

import dataclasses
from typing import NamedTuple

import pytest
from staging import MEAN, ONES, OWN, WRAP, backward, run, sound, step, w, waiting_in

from repro.check import rulebook
from repro.check.evidence import Evidence
from repro.check.judge import judge
from repro.core.events.backward import Expecting
from repro.core.events.data import JoinEnded, OutOfInputs
from repro.core.events.libraries import ClipLeftToDeepSpeed, DividedTwice, FsdpIgnored, PassedOver
from repro.core.events.model import CommHookRegistered
from repro.core.events.sharding import Sharded, SteppedEarly
from repro.launch.supervisor import Stop

SHARDED = Sharded(("w",), copy=(0, 1), peers=(0, 1))
WHOLE = (1.0, 2.0, 3.0, 4.0)
OWN_WHOLE = ((2.0, 0.0, 6.0, 0.0), (0.0, 4.0, 0.0, 8.0))
ZERO = (0.0, 0.0, 0.0)


class Case(NamedTuple):
    rule: str
    says: str
    fires: Evidence
    silent: Evidence


def half(values, rank, times=1.0):
    return tuple(times * value * (index // 2 == rank) for index, value in enumerate(values))


def sharded(factors=(1.0, 1.0), rates=(0.1, 0.1), events=(), synced=WHOLE, how=SHARDED):
    def script(rank):
        weights = half(WHOLE, rank), half(WHOLE, rank, 0.9)
        update = step(half(synced, rank, factors[rank]), *weights, rate=rates[rank])
        return [how, backward(rank, own=OWN_WHOLE[rank], after=half(synced, rank)), *events, update]

    return run(script, wrap=None)


def unused_by(ranks, gradient, **how):
    def script(rank):
        ran = dataclasses.replace(backward(rank, after=gradient), own={} if rank in ranks else w(OWN[rank]))
        return [dataclasses.replace(SHARDED, **how), ran, step(gradient)]

    return run(script, wrap=None)


def joined(*after_join, left=None, before=()):
    """Rank 0 goes on alone, and then both take another step."""
    left = left or OutOfInputs("train.py:join")
    return run(lambda rank: [*before, sound(rank), [] if rank else [*after_join], left, JoinEnded(), sound(rank)])


def alone(gradient, **changes):
    return [dataclasses.replace(backward(0, after=gradient), **changes), step(gradient)]


def used_earlier(last_on=(), **options):
    def script(rank):
        early = backward(rank, after=OWN[rank], expecting=Expecting.NO_SYNC)
        last = backward(rank, after=OWN[rank], carried=w(OWN[rank]))
        return [early, last if rank in last_on else dataclasses.replace(last, own={}), step(OWN[rank], after=OWN[rank])]

    return run(script, wrap=dataclasses.replace(WRAP, find_unused=True, **options))


def skipped_later(gradient):
    def script(rank):
        later = dataclasses.replace(backward(rank, after=gradient, carried=w(MEAN)), own={})
        return [backward(rank), later, step(gradient)]

    return run(script, wrap=dataclasses.replace(WRAP, find_unused=True, skips_unused=True))


def stuck_in_join(**options):
    ends = waiting_in("backward", backwards=2), waiting_in("all_reduce", backwards=1)
    wrap = dataclasses.replace(WRAP, **options)
    return run(lambda rank: [sound(rank), [OutOfInputs(None)] * rank], ends, wrap, Stop.STALLED)


def after(event):
    return run(lambda rank: [event, sound(rank)])


def clipped(asked, applied):
    return after(ClipLeftToDeepSpeed(asked, applied, "train.py:clip"))


HALVED = joined(alone((1.0, 0.0, 0.0)))
BY_ACTIVE = OutOfInputs("train.py:join", divides_by_all=False)
HOOK = (CommHookRegistered(None),)
DELAYED = dataclasses.replace(WRAP, delayed=("w",), ignored=("w",))
JOIN = "steps_after_a_rank_ran_out"
CASES = [
    Case("optimizers_get_the_mean", "shard-local-scale", sharded(factors=(0.5, 0.25)), sharded(factors=(0.3, 0.3))),
    Case("shards_step_alike", "rank-local-learning-rate", sharded(rates=(0.1, 0.2)), sharded()),
    Case("shards_step_alike", "last-backward-unsynced", sharded(events=[SteppedEarly(("w",), False)]), sharded()),
    Case("shards_step_alike", "hsdp-skipped-unit", sharded(events=[SteppedEarly(("b",), True)]), sharded()),
    Case("optimizers_get_the_mean", "fsdp2-rank-branch", unused_by([1], MEAN), unused_by([1], (0.5, 0.0, 0.0))),
    Case(
        "shards_step_alike",
        "fsdp-unused-zero-gradient",
        unused_by([0, 1], ZERO, zeros_for_unused=True),
        unused_by([1], MEAN, zeros_for_unused=True),
    ),
    Case("optimizers_get_the_mean", "gradient-is-not-the-mean", sharded(synced=(1.0, 2.0, 4.0, 3.0)), sharded()),
    Case("copies_agree", "skip-unused-no-sync", used_earlier(skips_unused=True), run()),
    Case("copies_agree", "skip-unused-rank-branch", used_earlier([0], skips_unused=True), run()),
    Case("copies_agree", "python-reducer-unused", used_earlier(python_reducer=True), run()),
    Case("optimizers_get_the_mean", "skip-unused-divides-gradient", skipped_later(ONES), skipped_later(MEAN)),
    Case("delayed_copies_agree", "any step may meet", run(wrap=DELAYED), run()),
    Case(
        "delayed_copies_agree",
        "delayed-all-reduce-race: ranks",
        run(lambda rank: [backward(rank), step(OWN[rank])], wrap=DELAYED),
        run(),
    ),
    Case(JOIN, "join-zero-stale-shard", joined(alone(OWN[0]), left=OutOfInputs(None, zero=True)), joined()),
    Case(JOIN, "join-comm-hook", joined(alone((1.0, 0.0, 0.0)), left=BY_ACTIVE, before=HOOK), joined()),
    Case(JOIN, "join-accumulation", joined(backward(0), alone((1.5, 0.0, 0.0), carried=w(ONES))), joined()),
    Case(JOIN, "join-unused-zero-gradient", joined(alone(ZERO, own={})), joined()),
    Case(JOIN, "gradients differ", joined(alone(ONES)), joined()),
    Case("schedule_loses_gradients", "zero-bubble-loses-gradients", after(PassedOver(("w",), None)), run()),
    Case("schedule_loses_gradients", "pipeline-divides-again", after(DividedTwice(("w",), None)), run()),
    Case("clip_ignored", "clipped at 1, and the script asks for a limit of 0.1", clipped(0.1, 1.0), clipped(0.1, 0.1)),
    Case("clip_ignored", "not clipped", clipped(1.0, 0.0), clipped(float("inf"), 0.0)),
    Case("fsdp_ignored", "the job under FSDP", after(FsdpIgnored(None)), run()),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.rule}-{case.says}")
def test_a_rule_speaks_only_on_its_fault(case):
    def said(evidence):
        ruling = rulebook.apply(evidence, [rule for rule in rulebook.all_rules() if rule.examine.__name__ == case.rule])
        findings = [f"{found.id}: {found.summary}" for found in ruling.findings]
        return [*findings, *(gap.text for gap in ruling.gaps), *ruling.limits]

    [sentence] = said(case.fires)
    assert case.says in sentence
    assert said(case.silent) == []


@pytest.mark.parametrize("last_on", [(), (0,)])
def test_without_those_options_a_layer_that_was_left_unsynced_is_not_put_down_to_them(last_on):
    assert [found.id for found in judge(used_earlier(last_on).job).findings] == ["last-backward-unsynced"]


def test_shards_add_up_to_the_whole():
    assert tuple(sharded().steps[0][1].step.gradients["w"].load()) == WHOLE
    assert judge(sharded().job).verdict == "match"


def test_the_steps_before_during_and_after_a_ranks_absence_are_judged():
    assert (len(HALVED.steps), len(HALVED.after_join)) == (2, 1)
    assert judge(HALVED.job).verdict == "match"
    assert judge(joined(alone(OWN[0]), left=BY_ACTIVE).job).verdict == "match"
    assert judge(joined(alone(OWN[0])).job).verdict == "inconclusive"


def test_a_hang_under_join_is_put_down_to_the_option_that_causes_it():
    assert judge(stuck_in_join(skips_unused=True).job).findings[0].id == "join-skip-unused"
    assert judge(stuck_in_join().job).findings[0].id != "join-skip-unused"
