"""The rules for what equal gradients do not show: buffers, modes, optimizers, and what is within a shard."""

import dataclasses

import pytest
from staging import MEAN, ONES, OWN, WRAP, backward, mean_over, run, sound, step, w
from test_strategies import OWN_WHOLE, SHARDED, WHOLE, Case, half

from repro.check import rulebook
from repro.check.derived.handover import last_step_alone
from repro.check.judge import judge
from repro.core.events.backward import Feed, Modes
from repro.core.events.model import BuffersChanged, BuffersHeld, Untied
from repro.core.events.reference import HandedOver, SteppedAlone
from repro.core.events.sharding import ShardsAtStart, ShardsUpdated
from repro.core.trace import Step

ON = Modes(on=("dropout",))
OFF = Modes(off=("dropout",), switched_off="train.py:eval")
LEFT_OFF = dataclasses.replace(OFF, evaluated=("dropout",))
MOVED = (0.9, 1.8, 2.7, 3.6)
MOVED_OTHERWISE = (0.6, 1.7, 2.8, 3.9)


def named(name, values):
    return {name: w(values)["w"]}


def with_buffers(values, changed=False, integers=False, sizes=(3, 3)):
    def script(rank):
        held = w(values[rank])
        first = BuffersHeld({} if integers else held, held if integers else {}, {"w": sizes[rank]})
        return [sound(rank), first, sound(rank), BuffersChanged(held if changed and rank else {})]

    return run(script)


def in_modes(*steps):
    """Each step has a mode for each rank."""
    return run(lambda rank: [[backward(rank, feed=Feed(modes=modes[rank])), step()] for modes in steps])


def with_a_head(held):
    """The model has ``w`` and ``head``, and the optimizer ``w`` and ``held``."""

    def script(rank):
        ran = dataclasses.replace(backward(rank), own=w(OWN[rank]) | named("head", ONES))
        began, taken = step(trainable=("w", *held))
        gradients = w(MEAN) | {name: w(ONES)["w"] if name == "head" else None for name in held}
        return [ran, began, dataclasses.replace(taken, gradients=gradients)]

    return run(script, wrap=dataclasses.replace(WRAP, parameters=("w", "head")))


def adversaries(leaked, reset=False, rounds=3):
    """The first optimizer's loss also reaches ``w``, which is the second optimizer's."""

    def script(rank):
        first = dataclasses.replace(backward(rank), own=named("generator", ONES) | w(leaked))
        began, taken = step(trainable=("generator",))
        other = dataclasses.replace(taken, gradients=named("generator", ONES), optimizer=1)
        return [[first, began, other, backward(rank, own=ONES, carried={} if reset else w(leaked)), step()]] * rounds

    return run(script)


def trunk_with_two_heads(rank):
    records = []
    for number, head in enumerate("ab", start=1):
        own = named(head, ONES) | w((-1.0, -1.0, -1.0) if head == "a" else ONES)
        ran = dataclasses.replace(backward(rank, carried=w(ONES) if head == "b" else {}), own=own)
        began, taken = step(trainable=(head,))
        records += [ran, began, dataclasses.replace(taken, gradients=named(head, ONES), optimizer=number)]
    return [records, step()] * 3


def starting(*shards):
    """For each matrix, the shard of each rank."""
    names = ("w", "b")[: len(shards)]

    def script(rank):
        start = {name: w(values[rank])["w"] for name, values in zip(names, shards, strict=True)}
        return [dataclasses.replace(SHARDED, parameters=names), ShardsAtStart(start), sound(rank)]

    return run(script, wrap=None)


def own_optimizer(after_alone, rate_alone=0.1, **how):
    def script(rank):
        ran = backward(rank, own=OWN_WHOLE[rank], after=half(WHOLE, rank))
        update = step(half(WHOLE, rank), half(WHOLE, rank), half(MOVED, rank))
        return [SHARDED, ran, HandedOver(kept=True), update, ShardsUpdated(1, "Muon", "train.py:muon", **how)]

    def alone(rank):
        taken = Step(w(WHOLE), w(WHOLE), w(after_alone), learning_rates=(rate_alone,))
        return [SteppedAlone(1, w(WHOLE), (mean_over(),)), taken]

    return run(script, wrap=None, alone=run(alone, ends=({"finished": True},)).job if after_alone else None)


UNTIED = Untied(("embed.weight", "head.weight"), "train.py:to_empty")
OPPOSED = (-1.0, -1.0, 0.0)
UNRELATED = (1.0, -1.0, 0.0)
BUFFERS, LEAK, UPDATES = "constant_buffers_differ", "gradients_of_another_loss", "updates_of_shards"
STALE, TWINS = "parameters_without_an_optimizer", "shards_repeat_each_other"
CASES = [
    Case(BUFFERS, "finding buffers-differ-at-start", with_buffers(OWN), with_buffers([ONES, ONES])),
    Case(BUFFERS, "finding buffers-differ", with_buffers(OWN), with_buffers(OWN, changed=True)),
    Case(BUFFERS, "warning buffers-differ", with_buffers(OWN, integers=True), with_buffers(OWN, sizes=(3, 4))),
    Case("modes_differ", "rank 1 trains dropout in eval mode", in_modes((ON, OFF)), in_modes((OFF, OFF))),
    Case("left_in_eval_mode", "step 2", in_modes((ON, ON), (LEFT_OFF,) * 2), in_modes((ON, ON), (OFF, OFF))),
    Case("left_in_eval_mode", "finding trains-in", in_modes((ON, ON), (LEFT_OFF,) * 2), in_modes((LEFT_OFF,) * 2)),
    Case(STALE, "finding optimizer-holds-stale-parameters", with_a_head(["old"]), with_a_head(["head", "old"])),
    Case("ties_broken", "finding tied-weights-untied", run(lambda rank: [UNTIED, sound(rank)]), run()),
    Case(STALE, "limit head: they get gradients", with_a_head([]), with_a_head(["head"])),
    Case(LEAK, "finding gradients-leak-between-optimizers", adversaries(OPPOSED), adversaries(OPPOSED, reset=True)),
    Case(LEAK, "gap shared-gradients", adversaries(UNRELATED), run(trunk_with_two_heads)),
    Case(LEAK, "gap shared-gradients", adversaries(OPPOSED, rounds=1), adversaries((0.0, 0.0, 0.0))),
    Case(TWINS, "finding shards-start-alike", starting([ONES, ONES]), starting(OWN)),
    Case(TWINS, "warning shards-start-alike", starting([ONES, ONES], OWN), starting(OWN, OWN)),
    Case(UPDATES, "finding shard-local-update", own_optimizer(MOVED_OTHERWISE), own_optimizer(MOVED)),
    Case(UPDATES, "could not repeat", own_optimizer(None), own_optimizer((0.95, 1.9, 2.85, 3.8), rate_alone=0.05)),
    Case(UPDATES, "gap shard-update-unproven", own_optimizer(MOVED_OTHERWISE, silent=False), run()),
    Case(UPDATES, "gap shard-update-unproven", own_optimizer(MOVED_OTHERWISE, random=True), run()),
]


def said(evidence, name):
    ruling = rulebook.apply(evidence, [rule for rule in rulebook.all_rules() if rule.examine.__name__ == name])
    return [
        *(f"finding {found.id}: {found.summary}" for found in ruling.findings),
        *(f"warning {found.id}: {found.summary}" for found in ruling.warnings),
        *(f"gap {gap.id}: {gap.text}" for gap in ruling.gaps),
        *(f"limit {limit}" for limit in ruling.limits),
    ]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.rule}-{case.says}")
def test_a_rule_speaks_only_on_its_fault(case):
    [sentence] = said(case.fires, case.rule)
    assert case.says in sentence
    assert said(case.silent, case.rule) == []


def test_an_optimizer_of_the_scripts_own_matches_only_once_one_process_has_repeated_it():
    assert last_step_alone(own_optimizer(None)) == 1
    assert judge(own_optimizer(None).job).verdict == "inconclusive"
    assert judge(own_optimizer(MOVED).job).verdict == "match"
