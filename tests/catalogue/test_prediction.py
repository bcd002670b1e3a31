"""What the catalogue expects of a cell on other releases of torch. The releases are those that were run."""

import pytest

from repro import catalogue
from repro.catalogue import prediction
from repro.core.cell import Cell
from repro.core.outcome import Environment
from repro.core.traits import Traits


@pytest.mark.parametrize(("torch", "fixes"), [("1.11.0", ()), ("2.4.0", ("join-comm-hook",))])
def test_a_fix_is_not_expected_to_cure_a_release_that_it_refuses(torch, fixes):
    cell = Cell(framework="torch", uneven_inputs="join_active", comm_hook="allreduce")
    assert prediction.cure("join-comm-hook", cell, Traits(), Environment(torch)) == fixes


@pytest.mark.parametrize("bug", ["hsdp-skipped-unit", "fsdp2-never-gathered", "fsdp2-mixed-dtype"])
def test_a_bug_that_upstream_has_fixed_is_no_longer_expected(bug):
    assert [catalogue.find(bug).affects(Environment(torch)) for torch in ("2.14.1", "2.15.0")] == [True, False]


@pytest.mark.parametrize(
    ("torch", "backend", "bug"), [("2.8.0", "gloo", "fsdp2-gloo-sum"), ("2.8.0", "nccl", None), ("2.9.0", "gloo", None)]
)
def test_sharded_gradients_are_summed_only_by_the_gloo_of_one_release(torch, backend, bug):
    cell = Cell(framework="torch", strategy="fsdp2")
    assert prediction.predict(cell, Traits(), Environment(torch, backend=backend)).bug == bug


def test_the_workaround_also_cures_a_changed_graph_beside_the_python_reducer(prover):
    cell = Cell(static_graph=True, optimization="manual", workload="gan_toggle", compile="python_reducer")
    traits, stack = prover.traits(cell), Environment("2.16.0", "2.6.6")
    assert prediction.predict(cell, traits, stack).bug == "static-graph-changed"
    assert prediction.predict(cell.changed({"optimization": "automatic"}), traits, stack).bug is None
    assert prediction.cure("static-graph-changed", cell, traits, stack) == ("static-graph-changed",)
