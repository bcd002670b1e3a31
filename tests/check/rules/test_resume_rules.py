"""The comparison of a resume, on staged launches: one rank's weight ``w`` is saved after step 2 of 5."""

import dataclasses

import pytest
from staging import MEAN, ONES, run, sound, w
from test_strategies import Case

from repro.check import rulebook
from repro.check.finding import Finding, Tried
from repro.check.resume import judge
from repro.core.events.data import BatchDrawn, PassBegan
from repro.core.events.resume import (
    Holder,
    Loaded,
    MicroBatch,
    NoKeyMatched,
    OptimizerState,
    Position,
    Saved,
    Schedule,
    StateSeen,
)
from repro.core.trace import Step

SAVED = Saved(Position(2), began=100.0, location="train.py:save", path="/last.pt", with_optimizer=True)
LOADED = Loaded("/last.pt", modified=101.0, location="train.py:load")
PASS = PassBegan(1, "train.py:loader", 9)
RUNNING = ({}, {})


def optimizer_at(step, **changes):
    state = OptimizerState(
        1, w((step, 1, 1)), {"w: momentum": w((step, 0, 0))["w"]} if step else {}, {"lr of group 0": 0.1}
    )
    return dataclasses.replace(state, **changes)


def average_at(step):
    return Holder("average", w((1 + step / 10, 1, 1)), number=2)


def training(step, optimizer=None, holders=None, drawn=None, inputs=None, gradient=MEAN, **state):
    """The records of the step that follows so many."""
    holders = (average_at(step),) if holders is None else holders
    return [
        drawn or BatchDrawn(1, 1, (f"sample {step}",), (str(step),)),
        MicroBatch(inputs or (f"batch {step}",), holders=holders),
        StateSeen(optimizer or optimizer_at(step), holders, **state),
        Step(w(gradient)),
    ]


def judged(resumed=training, unbroken=training, loaded=LOADED, saved=SAVED, steps=(2, 3, 4), ends=RUNNING):
    first = run(lambda rank: [PASS, *map(unbroken, (0, 1)), saved, *map(unbroken, (2, 3, 4))], RUNNING, None)
    second = run(lambda rank: [loaded or [], PASS, *map(resumed, steps)], ends, None)
    return judge.both_launches(first.job, second.job, Tried(1, 2, 0, "/last.pt", "train.py:save"), chosen=True)[0]


def said(judgement):
    return [each.id for each in (*judgement.findings, *judgement.warnings, *judgement.gaps)]


def with_optimizer(**changes):
    return lambda step: training(step, optimizer_at(step, **changes))


def scheduled(last_epoch, forecast):
    return with_optimizer(schedules=(Schedule("LambdaLR", {"last_epoch": last_epoch}, forecast),))


def drawing(seed):
    return lambda step: training(step, gradient=(seed, 1, 0), generators={"numpy.random": f"{seed} {step}"})


def augmented(step):
    return training(step, drawn=BatchDrawn(1, 1, ("other values",), (str(step),)), inputs=(f"noisy {step}",))


def test_the_same_steps_match():
    judgement = judged()
    assert (judgement.verdict, said(judgement), judgement.steps) == ("match", [], 3)


@pytest.mark.parametrize(
    ("resumed", "unbroken", "expected"),
    [
        (with_optimizer(weights=w((9, 1, 1))), training, ["resume-loses-weights"]),
        (with_optimizer(state={}), training, ["resume-loses-optimizer"]),
        (with_optimizer(settings={"lr of group 0": 0.2}), training, ["resume-loses-schedule"]),
        (scheduled(0, (0.1, 0.1)), scheduled(2, (0.1, 0.05)), ["resume-loses-schedule"]),
        (scheduled(0, (0.1, 0.05)), scheduled(2, (0.1, 0.05)), []),
        (lambda step: training(step, holders=(average_at(step - 2),)), training, ["resume-loses-average"]),
        (lambda step: training(step, holders=(average_at(min(step, 3)),)), training, ["resume-loses-average"]),
        (lambda step: training(step, gradient=ONES), training, ["resume-differs"]),
        (lambda step: training(step, optimizer_at(min(step, 3))), training, ["resume-differs"]),
        (lambda step: training(step, epoch=2), lambda step: training(step, epoch=1), ["resume-loses-place"]),
        (lambda step: training(step - 2, optimizer_at(step), (average_at(step),)), training, ["resume-loses-place"]),
        (augmented, training, ["resume-loses-random-state"]),
        (drawing(2), drawing(1), ["resume-loses-random-state"]),
    ],
)
def test_each_difference_has_its_name(resumed, unbroken, expected):
    assert said(judged(resumed, unbroken)) == expected


def test_a_run_from_scratch_is_told_only_that():
    judgement = judged(lambda step: training(step - 2), loaded=None)
    assert said(judgement) == ["resume-from-scratch"]
    assert judgement.findings[0].detail.endswith("no line was seen to load it")


def test_a_resume_from_an_older_file_of_the_users_is_no_finding():
    judgement = judged(lambda step: training(step + 50), loaded=Loaded("/old.pt", modified=1.0))
    assert judgement.verdict == "inconclusive"
    assert "loads /old.pt, which is from before this check" in judgement.reason


def test_a_resume_that_ends_early_has_lost_its_place():
    assert said(judged(steps=(2,), ends=({"finished": True},) * 2)) == ["resume-loses-place"]


def test_a_copy_that_training_neither_calls_nor_changes_may_differ():
    def with_copy(value, called=False):
        return lambda step: training(step, holders=(Holder("spare", w(value), number=2, called=called),))

    assert said(judged(with_copy(ONES), with_copy(MEAN))) == []
    assert said(judged(with_copy(ONES, True), with_copy(MEAN, True))) == ["resume-loses-average"]


def test_the_cure_is_in_the_terms_of_the_framework_that_saved():
    by_deepspeed = dataclasses.replace(SAVED, framework="deepspeed")
    assert "load_optimizer_states" in judged(with_optimizer(state={}), saved=by_deepspeed).findings[0].advice


def reloaded(**changes):
    saved = dataclasses.replace(SAVED, optimizers=(optimizer_at(1),))
    return run(lambda rank: [sound(rank), saved, LOADED, StateSeen(optimizer_at(1, **changes)), sound(rank)])


CASES = [
    Case(
        "nothing_loaded",
        "load-matches-no-key",
        run(lambda rank: [NoKeyMatched("train.py:load", "module.w", "w")]),
        run(),
    ),
    Case("state_comes_back", "resume-loses-optimizer", reloaded(number=2, state={}), reloaded(number=2)),
    # An optimizer that goes on with its own weights has not been resumed, whatever else was loaded.
    Case("state_comes_back", "resume-loses-weights", reloaded(number=2, weights=w(MEAN)), reloaded(weights=w(MEAN))),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.says)
def test_check_speaks_of_a_load_within_its_launch(case):
    [rule] = [each for each in rulebook.all_rules() if each.examine.__name__ == case.rule]
    assert {each.id for each in rule.examine(case.fires) if isinstance(each, Finding)} == {case.says}
    assert not any(isinstance(each, Finding) for each in rule.examine(case.silent))
