"""The edges of the judgement, on traces written by hand. Real ranks are in test_planted_faults.py."""

import hashlib
import math

import numpy
import pytest

from repro.core import parity
from repro.core.outcome import Verdict
from repro.core.trace import Step, Stored, Trace


@pytest.fixture
def trace(tmp_path):
    def stored(values):
        if values is None:
            return None
        array = numpy.array(values, dtype="float32")
        path = tmp_path / hashlib.sha256(array.tobytes()).hexdigest()
        array.tofile(path)
        return Stored(str(path), 0, array.shape, "float32", path.name, float(numpy.linalg.norm(array)))

    def build(steps=3, norms=None, skipped=False, **gradients):
        weights = {name: stored([1.0]) for name in gradients}
        step = Step({n: stored(g) for n, g in gradients.items()}, weights, weights, norms or {}, skipped=skipped)
        return Trace((step,) * steps)

    return build


def verdict(ranks, replay):
    return parity.judge(ranks, replay).verdict


def test_equal_traces_match_with_no_error(trace):
    attempt = parity.judge([trace(a=[1, 2])] * 2, trace(a=[1, 2]))
    assert (attempt.verdict, attempt.max_error) == (Verdict.MATCH, 0)


@pytest.mark.parametrize(("off", "expected"), [(5e-6, Verdict.MATCH), (2e-5, Verdict.MISMATCH)])
def test_the_bound_is_1e_5(trace, off, expected):
    assert verdict([trace(a=[1 + off])] * 2, trace(a=[1], norms={"a": 1})) is expected


def test_a_small_parameter_is_not_hidden_by_a_large_one(trace):
    replay = trace(a=[1e3], b=[1e-6], norms={"a": 1e3, "b": 1e-6})
    attempt = parity.judge([trace(a=[1e3], b=[2e-6])] * 2, replay)
    assert parity.first_difference(attempt.measures).parameters == ("b",)


def test_micro_batches_that_cancel_do_not_magnify_rounding(trace):
    assert verdict([trace(a=[2e-8])] * 2, trace(a=[-1e-8], norms={"a": 1})) is Verdict.MATCH


@pytest.mark.parametrize(("ranks", "replay"), [(None, [0]), ([0], None)])
def test_a_missing_gradient_is_not_a_zero_gradient(trace, ranks, replay):
    assert verdict([trace(a=[1], b=ranks)] * 2, trace(a=[1], b=replay)) is Verdict.MISMATCH


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_does_not_even_match_itself(trace, value):
    assert verdict([trace(a=[value])] * 2, trace(a=[value])) is Verdict.MISMATCH


def test_a_parameter_that_no_rank_recorded_is_a_mismatch(trace):
    assert verdict([trace(a=[1])] * 2, trace(a=[1], b=[1])) is Verdict.MISMATCH


def test_the_last_of_many_ranks_counts(trace):
    assert verdict([trace(a=[1])] * 7 + [trace(a=[2])], trace(a=[1])) is Verdict.MISMATCH


def test_stages_that_hold_different_parameters_match_together(trace):
    assert verdict([trace(a=[1]), trace(b=[2])], trace(a=[1], b=[2])) is Verdict.MATCH


def test_a_rank_that_stops_early_is_a_mismatch(trace):
    assert verdict([trace(4, a=[1]), trace(3, a=[1])], trace(4, a=[1])) is Verdict.MISMATCH


def test_a_step_that_only_one_rank_skips_is_a_mismatch(trace):
    assert verdict([trace(a=[1]), trace(a=[1], skipped=True)], trace(a=[1])) is Verdict.MISMATCH


def test_two_steps_are_not_a_proof(trace):
    assert verdict([trace(2, a=[1])] * 2, trace(2, a=[1])) is Verdict.INCONCLUSIVE
