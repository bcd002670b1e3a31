"""One test a cell of the suites in matrix.yaml."""

import pytest

from repro.core.cell import Cell
from repro.core.outcome import Verdict
from repro.matrix.suites import load_suite

# A prime above every axis's number of values, so that a sample does not keep to one value of any.
ONE_IN = 7


def sampled(*suites):
    """CI runs a sample of these suites, and ``nox -s suites`` the rest."""
    cells = [cell for suite in suites for cell in load_suite(name=suite).cells()]
    marks = [[], *[[pytest.mark.suites]] * (ONE_IN - 1)]
    params = [pytest.param(cell, id=cell.id, marks=marks[index % ONE_IN]) for index, cell in enumerate(cells)]
    return pytest.mark.parametrize("cell", params)


def assert_as_predicted(outcome):
    tracebacks = "".join(failure.traceback for failure in outcome.final.failures)
    assert outcome.as_expected, f"{outcome.surprise}: {outcome.final.reason}\n{tracebacks}"
    if outcome.attempt.verdict is Verdict.UNSUPPORTED:
        pytest.skip(outcome.attempt.reason)


def assert_proved(outcome):
    assert_as_predicted(outcome)
    assert outcome.final.verdict is Verdict.MATCH
    assert outcome.final.max_error <= 1e-5


@pytest.mark.parametrize("cell", load_suite(name="core").cells(), ids=lambda cell: cell.id)
def test_core(prover, cell):
    assert_proved(prover.prove(cell))


@sampled("workloads")
def test_workloads(prover, cell):
    assert_proved(prover.prove(cell))


@sampled("frameworks")
def test_frameworks(prover, cell):
    assert_proved(prover.prove(cell))


@sampled("join", "sharded", "compiled", "options", "pipelines", "resume")
def test_further_features(prover, cell):
    assert_as_predicted(prover.prove(cell))


SKIPPING = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True, "buckets": "many"}
TWO_LOSSES = {"workload": "two_losses", "optimization": "manual_no_sync", "accumulate_grad_batches": 2}
SHARDED_BERT = {"workload": "bert", "strategy": "fsdp2", "precision": "bf16-mixed"}


@pytest.mark.parametrize(
    ("settings", "bug"),
    [
        pytest.param(TWO_LOSSES | SKIPPING, "skip-unused-divides-gradient", id="a-skipped-bucket"),
        pytest.param(TWO_LOSSES | SKIPPING | {"comm_hook": "allreduce"}, None, id="a-hook-skips-its-division-too"),
        pytest.param(TWO_LOSSES | {"compile": "ddp_optimizer"}, None, id="one-graph-reaches-both-heads"),
        pytest.param(SHARDED_BERT, None, id="a-large-batch-has-the-rounded-weights"),
        pytest.param(
            SHARDED_BERT | {"accumulate_grad_batches": 12},
            None,
            id="a-large-batch-is-not-summed-in-bf16",
            marks=pytest.mark.suites,
        ),
    ],
)
def test_cells_beyond_the_suites(prover, settings, bug):
    outcome = prover.prove(Cell(framework="torch", **settings))
    assert_as_predicted(outcome)
    assert (outcome.bug, outcome.attempt.verdict) == (bug, "mismatch" if bug else "match")


@pytest.mark.parametrize("static_graph", [False, True])
def test_a_workaround_that_searches_turns_skipping_off(prover, static_graph):
    settings = TWO_LOSSES | SKIPPING | {"find_unused_parameters": False, "optimization": "manual"}
    assert_proved(prover.prove(Cell(framework="torch", static_graph=static_graph, **settings)))


def test_zeros_for_an_unused_layer_meet_kept_gradients_of_another_dtype(prover):
    sharded = {"strategy": "fsdp2", "sharded_units": "model", "reduce_scatter_unused_params": True}
    cell = Cell(framework="torch", workload="unused_branch", precision="bf16-mixed", accumulate_grad_batches=2)
    assert_as_predicted(prover.prove(cell.changed(sharded)))


def test_the_hf_trainer_cannot_express_a_sparse_gradient(prover):
    assert prover.predict(Cell(framework="hf_trainer", workload="sparse_embedding")).verdict is Verdict.UNSUPPORTED


def test_the_fixes_for_join_know_a_network_that_is_frozen_in_the_first_forward(prover):
    gan = Cell(framework="torch", workload="gan_toggle", optimization="manual", find_unused_parameters=True)
    assert_proved(prover.prove(gan.changed({"uneven_inputs": "join", "accumulate_grad_batches": 2})))
