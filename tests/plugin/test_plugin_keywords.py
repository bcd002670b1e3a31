"""``pytest -k`` with the plugin: a feature or a bug selects its tests, however their ids spell it."""

import pytest

NAMES = """
import pytest

@pytest.mark.parametrize("case", [
    "static-graph-accumulation", "static_graph_changed", "static graph", "checkpoint-ready-twice", "log-in",
    "accumulator",
])
def test_a(case): ...

@pytest.mark.parametrize("static_graph", [False, True], ids=["off", "on"])
def test_b(static_graph): ...

@pytest.mark.parametrize("options", [{"checkpointing": "none"}, {"checkpointing": "reentrant"}], ids=["kept", "again"])
def test_c(options): ...
"""
CELLS = """
import pytest
from repro.plugin import cells

@pytest.mark.parametrize("cell", cells(only=["optimization=manual"]))
def test_a(cell): ...
"""


@pytest.fixture
def selected(pytester):
    def select(source, keyword):
        pytester.makepyfile(test_it=source)
        run = pytester.inline_run("-p", "repro.plugin", "--collect-only", "-qq", "-k", keyword)
        return run.getcall("pytest_collection_finish").session.items

    return select


@pytest.mark.parametrize(
    ("keyword", "ids"),
    [
        ("static_graph", ["static-graph-accumulation", "static_graph_changed", "static graph", "on"]),
        ("static-graph", ["static-graph-accumulation", "static_graph_changed", "static graph", "on"]),
        ("static_graph_accumulation", ["static-graph-accumulation"]),
        ("static-graph-changed", ["static_graph_changed"]),
        ("checkpoint_ready_twice", ["checkpoint-ready-twice"]),
        ("checkpointing", ["again"]),
        ("grad", []),
        ("log_in", []),
    ],
)
def test_a_keyword_selects_by_any_spelling(selected, keyword, ids):
    assert [item.callspec.id for item in selected(NAMES, keyword)] == ids


@pytest.mark.parametrize(
    ("keyword", "axis", "values", "count"),
    [
        ("static-graph", "static_graph", {True}, 54),
        ("accumulate_grad_batches", "accumulate_grad_batches", {2, 3}, 72),
        ("accumulate_grad_batches_3", "accumulate_grad_batches", {3}, 36),
        ("not checkpointing", "checkpointing", {"none"}, 36),
        ("find-unused-parameters", "find_unused_parameters", {True}, 54),
        ("precision", "precision", {"bf16-mixed", "16-mixed"}, 72),
    ],
)
def test_an_axis_selects_the_cells_in_which_it_is_on(selected, keyword, axis, values, count):
    found = [getattr(item.callspec.params["cell"].cell, axis) for item in selected(CELLS, keyword)]
    assert (set(found), len(found)) == (values, count)
