"""The rules that read the experiments: each speaks on its fault, and not on the nearest evidence without it."""

import dataclasses
import math

import pytest
from staging import MEAN, ONES, OWN, WRAP, backward, run, sound, step, w
from test_state_rules import said
from test_strategies import Case

from repro.check.judge import judge
from repro.core.events.backward import GatherInLoss, GradientHooked
from repro.core.events.experiments import (
    Deal,
    FirstStep,
    LayerOutput,
    MadeUp,
    RedealBegan,
    Redealt,
    TrialEnded,
    TrialStep,
)
from repro.core.events.model import WeightsUsed
from repro.core.events.sharding import CrossedStages, Exchanged
from repro.core.events.updates import Clipped, OwnOptimizer, Summed
from repro.core.trace import Step

ALONE = ({"finished": True},)
NORM = (Summed("train.py:all_reduce", (2.5,)),)
HOOK = GradientHooked("w", "train.py:hook")
GATHER = GatherInLoss("train.py:gather")
STEPPED = (0.9, 0.8, 1.0)


def times(factor, values=MEAN):
    return tuple(factor * value for value in values)


def made_up(gradient, kind=MadeUp.PLAIN, after=STEPPED, limits=()):
    return [TrialStep(kind, 1, (math.hypot(*gradient),), limits), Step(w(gradient), w(ONES), w(after)), TrialEnded({})]


def trial(plain, shifted=None, again=None, after_shift=STEPPED):
    steps = [made_up(plain), made_up(shifted or plain, MadeUp.SHIFTED, after_shift), made_up(again or plain)]
    return run(lambda rank: steps).job


def single_process(gradient, **how):
    return run(lambda rank: made_up(gradient, **how), ends=ALONE).job


def scaled(factor, factor_alone=None, sums=(), again=None):
    """The ranks multiply the gradient by one factor, and one process, if it ran, by another."""
    launches = {
        "trial": trial(times(factor), again=again),
        "single_process": factor_alone and single_process(times(factor_alone)),
    }
    return run(lambda rank: [backward(rank), step(times(factor), sums=sums)], **launches)


def hooked(**results):
    return run(lambda rank: [HOOK, backward(rank, after=ONES), step(ONES)], trial=trial(ONES, **results))


def reducing(after_shift=STEPPED, after_alone=STEPPED):
    def script(rank):
        return [backward(rank, after=OWN[rank]), step(OWN[rank], own_optimizer=OwnOptimizer("Muon", "train.py:muon"))]

    return run(
        script,
        wrap=None,
        trial=trial(MEAN, after_shift=after_shift),
        single_process=single_process(MEAN, after=after_alone),
    )


def clipped(limit_alone):
    clip = Clipped(1, "train.py:clip", 0.5, gradients=w(MEAN), by_the_script=True)
    one = single_process(MEAN, limits=(("train.py:clip", limit_alone),))
    return run(lambda rank: [backward(rank), clip, step()], single_process=one)


def dealt(across, *events, shuffled=MEAN, squares=1.0, exchanged=False):
    def layers(deal):
        return (LayerOutput("Norm", "train.py:norm", 8, squares if deal is Deal.ACROSS_RANKS else 1.0, exchanged),)

    steps = [
        Redealt(deal, w(values), layers(deal)) for deal, values in zip(Deal, (MEAN, shuffled, across), strict=True)
    ]
    return run(lambda rank: [*events, sound(rank), RedealBegan("one dataset"), steps])


def cut(squares_alone, inputs_alone=(3.0, 5.0)):
    """Each rank has one half of every sequence."""

    def part(rank):
        first = FirstStep((1.0 + rank, 1.0 + 3 * rank), False, {"w": 3.0}, {"w": 5.0})
        return [Exchanged("all_gather", dimensions=3), backward(rank), first, step()]

    whole = FirstStep(inputs_alone, False, {"w": 3.0}, {"w": squares_alone})
    return run(part, uncut=run(lambda rank: [backward(rank), whole, step()], ends=ALONE).job)


def passed_on(gradient):
    def stage(rank):
        crossed = CrossedStages("output", w(MEAN if rank else gradient)["w"], bool(rank), "train.py:backward")
        return [Exchanged("send", peer=1 - rank), crossed, backward(rank), step(OWN[rank], before=OWN[rank])]

    return run(stage, wrap=None)


def used(weights, **how):
    return run(lambda rank: [sound(rank), WeightsUsed("train.py:evaluate", w(weights[rank]), **how)])


SUM, ONE, BATCH = "only_the_sum_counts", "one_process_does_the_same", "only_the_global_batch_counts"
AFTER = "copies_agree_after_the_steps"
CASES = [
    Case(SUM, "finding update-depends-on-ranks", hooked(shifted=MEAN), hooked()),
    Case(SUM, "two steps on the same gradients differ", hooked(shifted=MEAN, again=MEAN), hooked()),
    Case(SUM, "finding update-depends-on-ranks", reducing(after_shift=(0.5, 1.0, 1.0)), reducing()),
    Case(ONE, "finding gradient-norm-overcounted", scaled(0.4, 0.4 * 2**0.5, NORM), scaled(0.4, 0.4, NORM)),
    Case(ONE, "gets 0.75 times", scaled(0.3, 0.4), scaled(0.3, 0.3)),
    Case(ONE, "limit whether the numbers", scaled(0.3, 0.4, again=times(0.2)), scaled(0.3, 0.3, again=times(0.2))),
    Case(ONE, "gap gradients-changed", scaled(0.3, None, NORM), run()),
    Case(ONE, "finding gradients-not-averaged: Muon", reducing(after_alone=(0.95, 0.9, 1.0)), reducing()),
    Case(ONE, "the limit of the clip is 0.5, and 1", clipped(1.0), clipped(0.5)),
    Case(BATCH, "finding loss-depends-on-split", dealt(ONES, GATHER), dealt(MEAN, GATHER)),
    Case(BATCH, "finding loss-depends-on-split", dealt(ONES, squares=2.0, exchanged=True), dealt(MEAN, squares=2.0)),
    Case(BATCH, "warning loss-depends-on-split", dealt(ONES), dealt(ONES, GATHER, shuffled=OWN[1])),
    Case(BATCH, "warning loss-depends-on-split", dealt(ONES, GATHER, squares=2.0), run()),
    Case("stages_pass_the_gradient_on", "finding cut-changes", passed_on(ONES), passed_on(times(0.5))),
    Case("whole_model_gives_the_same", "finding cut-changes-the-gradient", cut(5.5), cut(5.0)),
    Case("whole_model_gives_the_same", "other samples", cut(5.5, inputs_alone=(1.0, 1.0)), run()),
    Case(AFTER, "finding rank-local-update", used((STEPPED, ONES)), used((ONES, ONES))),
    Case(AFTER, "finding rank-local-update", used(OWN, at_the_end=True), used((ONES, ONES), at_the_end=True)),
    Case(AFTER, "warning rank-local-update", used((STEPPED, ONES), at_the_end=True), run()),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.rule}-{case.says}")
def test_a_rule_speaks_only_on_its_fault(case):
    [sentence] = said(case.fires, case.rule)
    assert case.says in sentence
    assert said(case.silent, case.rule) == []


def test_a_trained_layer_that_ddp_ignores_is_compared():
    apart = run(
        lambda rank: [backward(rank), step(OWN[rank], after=OWN[rank])], wrap=dataclasses.replace(WRAP, ignored=("w",))
    )
    [finding] = judge(apart.job).findings
    assert (finding.id, finding.parameters) == ("parameters-outside-ddp", ("w",))
    assert "told to ignore" in finding.detail


def test_weights_that_start_uninitialised_are_not_put_down_to_a_division():
    unset = (math.nan, 0.0, 0.0)
    [finding] = judge(run(lambda rank: [backward(rank), step(unset, unset, unset)]).job).findings
    assert "before the first step" in finding.detail
    assert "to_empty" in finding.advice


def test_gradients_that_the_script_makes_finite_are_not_vouched_for():
    judged = judge(run(lambda rank: [backward(rank, own=(math.nan, rank, 0.0)), step()]).job)
    assert [gap.id for gap in judged.gaps] == ["nothing-compared"]


def test_a_probe_that_only_one_rank_trains_is_a_gap():
    began, taken = step(trainable=("probe",))
    probe = [dataclasses.replace(began, built="train.py:probe"), dataclasses.replace(taken, optimizer=1)]
    judged = judge(run(lambda rank: [sound(rank), probe * (rank == 0)]).job)
    assert "trained-on-some-ranks" in [gap.id for gap in judged.gaps]
