"""One test a cell of the suites in matrix.yaml."""

import pytest

from repro.matrix import load_suite
from repro.outcome import Verdict


def cells(suite):
    return pytest.mark.parametrize("cell", load_suite(name=suite).cells(), ids=lambda cell: cell.id)


def assert_proved(outcome):
    tracebacks = "".join(failure.traceback for failure in outcome.final.failures)
    assert outcome.as_expected, f"{outcome.surprise}: {outcome.final.reason}\n{tracebacks}"
    if outcome.attempt.verdict is Verdict.UNSUPPORTED:
        pytest.skip(outcome.attempt.reason)
    assert outcome.final.verdict is Verdict.MATCH
    assert outcome.final.max_error <= 1e-5


@cells("core")
def test_core(prover, cell):
    assert_proved(prover.prove(cell))


@cells("workloads")
def test_workloads(prover, cell):
    assert_proved(prover.prove(cell))


@cells("frameworks")
def test_frameworks(prover, cell):
    assert_proved(prover.prove(cell))
