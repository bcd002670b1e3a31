"""Models that are spelt out in their names."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repro.core.cell import AXES, Cell
from repro.core.errors import BadInput
from repro.core.graph import parse
from repro.matrix.hunt import models
from repro.matrix.suites import load_suite

SPARSE_SUM = "graph.linear0.sparse.add1_2"


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(0, 2**32))
def test_a_drawn_graph_is_read_back_from_its_name_and_shrinks_to_an_end(seed):
    graph, met = models.draw(random.Random(seed)), set()
    while graph:
        assert parse(str(graph)) == graph not in met
        met.add(graph)
        graph = next(reversed(models.smaller(graph)), None)
    assert min(len(each.steps) for each in met) == 1


@pytest.mark.parametrize(
    "typed", ["Graph.Linear0.SPARSE.add1_2", "graph.linear_0.sparse.add1-2", "graph.linear00.sparse.add_1_2"]
)
def test_a_name_is_read_as_people_type_it(typed):
    assert AXES["workload"].parse(typed) == SPARSE_SUM


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("graph.liner0", "Did you mean 'linear'"),
        ("graph.linear", "takes 1 number"),
        ("graph.linear1", "comes later"),
        ("graph.unused.linear1", "has no value"),
        ("graph.tanh0.tied1_1", "must name a step of these kinds"),
        ("graph.linear0.tanh1.imul2", "can only change the step just before"),
        ("graph.frozen0.tanh1", "no layer that trains"),
        ("graph.linear0.expand1.tanh2.norm3", "nothing but rounding"),
        ("graph.", "step of a graph"),
        ("graph.linear0.print(1)", "step of a graph"),
        ("graph" + ".linear0" * 41, "at most 40 steps"),
    ],
)
def test_a_name_that_is_no_model_is_refused_with_the_reason(name, message):
    with pytest.raises(BadInput, match=message):
        AXES["workload"].parse(name)


def test_a_module_that_is_called_graph_is_still_a_factory():
    assert Cell(workload=AXES["workload"].parse("graph.Net:build")).has_own_workload


def test_a_suite_runs_on_a_graph_that_it_does_not_list():
    cells = load_suite().cells([f"workload={SPARSE_SUM}", "framework=torch", "precision=32"])
    assert (len(cells), {(cell.workload, cell.framework) for cell in cells}) == (108, {(SPARSE_SUM, "torch")})


def train_each(names):
    """The graphs in which the parameters with a gradient are not those that the name says."""
    from repro.core.graph import parse
    from repro.matrix.training.graph_workload import Chain, GraphWorkload

    wrong = []
    for graph in map(parse, names):
        workload = GraphWorkload(graph, 1, Cell())
        workload(0)[0].backward()
        Chain(graph, 1, Cell())(0)[0].backward()
        layers = {graph.layer_of(number) for number in graph.in_the_loss - {0}}
        for number in layers:
            layer = getattr(workload.model, f"layer{number}", None)
            if layer and any(each.requires_grad and each.grad is None for each in layer.parameters()):
                wrong.append(str(graph))
    return wrong


def test_one_device_trains_every_graph_that_is_drawn_or_shrunk_to(launcher):
    luck = random.Random(0)
    drawn = [models.draw(luck) for _ in range(200)]
    names = sorted({str(each) for graph in drawn for each in (graph, *models.smaller(graph)[:3])})
    assert launcher.run(train_each, names, world_size=1, group=False).values() == [[]]


@pytest.mark.parametrize(
    ("name", "traits"),
    [
        (SPARSE_SUM, {"shares_a_sparse_gradient"}),
        ("graph.embed.sparse.add1_2.linear3", {"shares_a_sparse_gradient", "shares_a_sparse_gradient_under_autocast"}),
        ("graph.sparse.linear0.add1_2", set()),  # the other branch has used its gradient by then
        ("graph.sparse.tied1_1", {"sparse_layer_gets_dense_gradient"}),
        ("graph.sparse.linear0", {"sparse_layer_gets_no_gradient"}),
        ("graph.linear0.out1.linear0", {"returns_an_unused_output"}),
        ("graph.linear0.out1.linear1", set()),
    ],
)
def test_what_ddp_minds_in_a_graph_is_measured(prover, name, traits):
    measured = vars(prover.traits(Cell(workload=name)))
    assert {trait for trait in measured if measured[trait] and ("sparse_" in trait or "output" in trait)} == traits
