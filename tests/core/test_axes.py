import ast
import dataclasses
import importlib.util
from pathlib import Path

import pytest

from repro.core.axes import Choice, DdpSwitch, StringEnum, spell
from repro.core.cell import AXES, Cell, Framework, axes_of
from repro.core.outcome import Environment
from repro.matrix import support

STACK = Environment("2.13.0", "2.6.6", None, "5.27.1", "1.16.0")


class Colour(StringEnum):
    RED = "red"
    BLUE = "blue"


def test_a_ddp_switch_is_off_by_default_in_ddp_itself():
    """Off is left unsaid. Were DDP's default anything else, a cell could match with the argument still on."""
    source = Path(importlib.util.find_spec("torch").origin).parent / "nn" / "parallel" / "distributed.py"
    classes = {getattr(node, "name", ""): node for node in ast.parse(source.read_text(encoding="utf-8")).body}
    methods = {getattr(node, "name", ""): node for node in classes["DistributedDataParallel"].body}
    signature = methods["__init__"].args
    defaults = {arg.arg: ast.unparse(value) for arg, value in zip(signature.args[::-1], signature.defaults[::-1])}
    switches = [name for name, axis in AXES.items() if isinstance(axis, DdpSwitch) and name in defaults]
    assert {name: defaults[name] for name in switches} == dict.fromkeys(["static_graph", *switches], "False")


def test_an_axis_without_evidence_is_impossible():
    with pytest.raises(TypeError, match="needs evidence"):
        Choice(Colour.RED, None)
    with pytest.raises(TypeError, match="colour is no axis"):
        axes_of(dataclasses.make_dataclass("Wider", [("colour", str, "red")], bases=(Cell,), frozen=True))


@pytest.mark.parametrize("name", AXES)
def test_a_default_is_read_as_it_is_spelt(name):
    assert AXES[name].parse(spell(AXES[name].default)) == AXES[name].default


def test_ids_are_those_of_the_first_release():
    assert Cell().id == "lightning-mlp-accumulate1-automatic-fp32-ranks2"
    assert Cell(True, 3, "reentrant", "manual", True, "16-mixed", "bert", "torch", 4, "many").id == (
        "torch-bert-static_graph-accumulate3-ckpt_reentrant-manual-find_unused_parameters-fp16-ranks4-many_buckets"
    )


def test_an_id_names_a_pipeline_or_a_resume_only_where_there_is_one():
    plain = Cell(framework="torch")
    assert plain.changed({"pipeline": "1f1b"}).id == f"{plain.id}-pipeline_1f1b"
    resumed = plain.changed(
        {"resume": "epoch_end", "saving": "dcp", "loader": "stateful", "shuffle": True, "workers": 2}
    )
    assert resumed.id == f"{plain.id}-resume_epoch_end-dcp-stateful_loader-shuffle-workers2"


@pytest.mark.parametrize("framework", Framework)
def test_a_driver_that_has_not_heard_of_an_axis_says_so(framework, monkeypatch):
    cell = Cell(framework=framework)
    monkeypatch.setitem(AXES, "colour", Choice(Colour.RED, lambda cell, observed: ""))
    monkeypatch.setattr(Cell, "colour", Colour.RED, raising=False)
    assert support.stack_lacks(cell, STACK) == ""
    monkeypatch.setattr(Cell, "colour", Colour.BLUE)
    assert support.stack_lacks(cell, STACK) == f"the {framework} driver cannot express colour=blue"


def test_an_argument_of_ddp_that_the_trainer_would_drop_is_unsupported(monkeypatch):
    monkeypatch.setattr(Cell, "ddp_options", lambda cell: {"mixed_precision": True})
    assert "does not pass mixed_precision" in support.stack_lacks(Cell(framework="hf_trainer"), STACK)
