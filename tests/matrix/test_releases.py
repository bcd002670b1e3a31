"""What decides whether a cell can run: the release of torch, and the traits of its workload."""

import pytest

from repro.core.cell import Cell
from repro.core.outcome import Environment
from repro.matrix import support


@pytest.mark.parametrize(
    ("setting", "lacking", "having"),
    [
        ({"strategy": "fsdp2"}, "2.6.0", "2.8.0"),
        ({"compile": "python_reducer"}, "2.6.0", "2.8.0"),
        ({"compile": "ddp_optimizer"}, "1.11.0", "2.4.0"),
        ({"skip_all_reduce_unused_params": True}, "2.6.0", "2.8.0"),
    ],
)
def test_a_setting_is_unsupported_before_the_release_that_has_it(setting, lacking, having):
    cell = Cell(framework="torch", **setting)
    assert f"or later, and this is {lacking}" in support.stack_lacks(cell, Environment(lacking))
    assert support.stack_lacks(cell, Environment(having)) == ""


@pytest.mark.parametrize(("workload", "twice"), [("mlp", False), ("shared_block", True), ("tied", True)])
def test_the_traits_show_a_parameter_that_one_forward_uses_twice(prover, workload, twice):
    assert prover.traits(Cell(workload=workload)).uses_a_parameter_twice is twice
