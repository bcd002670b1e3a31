"""``compare`` tells gradients that moved from gradients that were only rounded otherwise."""

import json
import re
from pathlib import Path

import numpy
import pytest

from repro.cli.results import write_results
from repro.core.cell import Cell
from repro.core.outcome import Results
from repro.core.projection import Agreement, Drift, compare_projections, project
from repro.core.stored import InMemory

EARLIER = Path(__file__).parents[1] / "data" / "results-format-1.json"
PRECISIONS = ["32-true", "16-mixed", "bf16-mixed"]


@pytest.fixture
def prove(prover, monkeypatch):
    def run(change="", factory="factory", **settings):
        monkeypatch.setenv("STACK", change)
        outcome = prover.prove(Cell(workload=f"drifting:{factory}", framework="torch", **settings))
        assert outcome.final.verdict == "match", outcome.final.reason
        return outcome

    return run


@pytest.fixture
def drift(prove):
    return lambda change, **settings: compare_projections(
        *(prove(each, **settings).final.projection for each in ("", change))
    )


@pytest.fixture
def compare(cli, launcher, tmp_path):
    def run(old, new):
        for name, outcome in (("old.json", old), ("new.json", new)):
            write_results(Results(launcher.environment, "own", (outcome,), 1), tmp_path / name, None)
        status, output, _ = cli("compare", tmp_path / "old.json", tmp_path / "new.json", "--json", tmp_path / "out")
        return status, " ".join(output.split()), json.loads((tmp_path / "out").read_text())

    return run


@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_output_that_is_five_percent_larger_has_drifted(prove, precision):
    old, new = (prove(each, precision=precision).final.projection for each in ("", "scale"))
    found = compare_projections(old, new)
    assert isinstance(found, Drift)
    assert (found.step, 0.04 < found.error < 0.2) == (1, True)
    assert "2.key.bias" in old.steps[0].gradients.keys() - found.parameters


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("change", ["order", "last_bit"])
def test_rounding_is_no_drift(prove, precision, change):
    old, new = (prove(each, precision=precision).final.projection for each in ("", change))
    assert old.steps[0] != new.steps[0]
    assert isinstance(compare_projections(old, new), Agreement)


def test_a_kink_excuses_only_the_layers_before_it(drift):
    assert set(drift("scale", factory="on_a_kink").parameters) == {"2.weight", "2.bias"}


@pytest.mark.parametrize("rounding", ["", "order"])
def test_a_drift_that_only_a_later_batch_shows_is_found_although_adam_has_parted_the_weights(drift, rounding):
    assert drift(f"scale_of_the_last_batch {rounding}").step == 4


@pytest.mark.parametrize(
    ("change", "what"),
    [
        ("weights", "weights"),
        ("buffer", "weights"),
        ("array", "batches"),
        ("labels", "batches"),
        ("shuffled", "batches"),
    ],
)
def test_other_inputs_are_not_compared(drift, change, what):
    assert drift(change).reason.startswith(f"the two runs began from other {what}")


def test_compare_fails_on_a_drift_and_gives_its_size_and_parameters(prove, compare):
    settings = {"static_graph": True, "accumulate_grad_batches": 2}  # only the run with its fix has gradients
    old = prove(**settings)
    status, output, found = compare(old, prove("scale", **settings))
    ((drifted,), unchanged) = found["drifted"], found["unchanged"]
    assert (status, drifted["id"], unchanged) == (1, old.cell.id, 0)
    assert f"relative difference {drifted['error']:.2g} on the batches of step 1" in output
    assert f"parameters {drifted['parameters'][0]}, " in output
    status, output, found = compare(old, old)
    assert (status, found["drifted"], found["not_compared"]) == (0, [], [])
    assert re.search(r"agree within rounding in 1 cell. A change of under 0\.0\d+% would pass", output)


def test_compare_says_when_it_compared_no_numbers(prove, compare):
    status, output, found = compare(prove(), prove("weights"))
    assert (status, found["drifted"], len(found["not_compared"])) == (0, [], 1)
    assert "0 drifted, 1 with gradients not compared" in " ".join(output.split())
    assert "The numbers were not compared in 1 cell: the two runs began from other weights" in output
    assert "agree" not in output


def test_a_file_of_an_earlier_release_has_no_numbers_to_compare(cli):
    status, output, _ = cli("compare", EARLIER, EARLIER)
    assert (status, "agree" in output) == (0, False)
    assert "has no projections of gradients: an earlier ddp-repro wrote it" in " ".join(output.split())


@pytest.mark.parametrize("weights", ["AAAA", "not base64", None])
def test_a_damaged_projection_is_bad_input(cli, tmp_path, weights):
    document = json.loads(EARLIER.read_text())
    document["results"][0]["projection"] = {"weights": weights, "steps": [], "tolerances": {}}
    (tmp_path / "damaged.json").write_text(json.dumps(document))
    status, _, errors = cli("compare", EARLIER, tmp_path / "damaged.json")
    assert (status, "damaged.json is not a results file" in errors) == (2, True)


def test_a_tensor_is_projected_as_in_the_files_that_users_have():
    stored = "AAAcwgAAKMIAACTCAAAoQgAAqEEAAFDBAABQwQAAUEEAAFBBAAD4wQAAUMEAAAxCAAAUwg=="
    assert project("weight", InMemory.of(numpy.arange(30.0))) == stored
