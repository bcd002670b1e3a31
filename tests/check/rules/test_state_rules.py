"""The rules for what equal gradients do not show: buffers, modes, optimizers, and what is within a shard."""

import dataclasses

import pytest
from staging import MEAN, ONES, OWN, WRAP, backward, run, sound, step, w
from test_strategies import SHARDED, Case

from repro.check import rulebook
from repro.core.events.backward import Feed, Modes
from repro.core.events.model import BuffersChanged, BuffersHeld, Untied
from repro.core.events.sharding import ShardsAtStart

ON = Modes(on=("dropout",))
OFF = Modes(off=("dropout",), switched_off="train.py:eval")
LEFT_OFF = dataclasses.replace(OFF, evaluated=("dropout",))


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


UNTIED = Untied(("embed.weight", "head.weight"), "train.py:to_empty")
OPPOSED = (-1.0, -1.0, 0.0)
UNRELATED = (1.0, -1.0, 0.0)
BUFFERS, LEAK = "buffers_agree", "gradients_of_another_loss"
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
