"""A search for the release in which a cell's gradients moved."""

import base64
import struct
import subprocess

import pytest

from repro.core.projection import ProjectedStep, Projection
from repro.matrix.cell_probe import CellProbe
from repro.versions.trial import ProbeResult, Result

MODEL = """
import torch, toy
def factory():
    batches = [torch.randn(4, 3) for _ in range(8)]
    return torch.nn.Linear(3, 2), batches, lambda model, x: (toy.SCALE * model(x)).square().mean()
"""


def projected(size):
    return base64.b64encode(struct.pack("<13f", *[size] * 13)).decode()


@pytest.fixture
def cells(publish, monkeypatch):
    """Publishes releases that each say what a cell does on them: crash, or match with these weights and gradient."""

    def run(probe, stack, package, log):
        shows = subprocess.check_output([stack.interpreter, "-c", "import toy; print(toy.SHOWS)"], text=True).split()
        if shows == ["crash"]:
            return ProbeResult(Result.BAD, "crash", symptom="crash")
        weights, gradient = (projected(float(size)) for size in shows)
        step = ProjectedStep(1, projected(1), {"head.weight": gradient})
        return ProbeResult(Result.GOOD, "match", projection=Projection(weights, (step,), {"head.weight": 1e-3}))

    monkeypatch.setattr(CellProbe, "run", run)
    monkeypatch.setattr(CellProbe, "companions", lambda *_: ())
    return lambda releases: publish([f"SHOWS = {shows!r}" for shows in releases.split(", ")])


@pytest.mark.parametrize(
    ("releases", "expected"),
    [
        ("1 1, 1 1.00001, 1 1, 1 2, 1 2", (0, "boundary", "1.2", "1.3")),
        ("1 1, 1 2, 1 2, 1 3, 1 3", (0, "boundary", "1.0", "1.1")),
        ("1 1, 1 1, 5 7, 1 2, 1 2", (0, "range", "1.1", "1.3")),
        ("1 1, 1 1, crash, 1 2, 1 2", (0, "range", "1.1", "1.3")),
        ("1 1, 1 2, 1 2, 1 2, crash", (0, "boundary", "1.3", "1.4")),
        ("1 1, 1 1, 1 1, 1 1, 1 1.00001", (1, "no_bad_release", None, None)),
    ],
)
def test_gradients_count_only_where_both_ends_match(cells, search, releases, expected):
    cells(releases)
    ran = search("1.0", "1.4", test=("--only", "framework=torch"))
    assert (ran.status, ran.json["conclusion"], ran.json["good"], ran.json["bad"]) == expected


def test_ends_that_began_from_other_weights_are_not_called_alike(cells, search):
    cells("1 1, 5 1")
    ran = search("1.0", "1.1", test=("--only", "framework=torch"))
    assert ran.status == 3
    assert "their gradients cannot be compared: the two runs began from other weights" in ran.err


@pytest.mark.suites
def test_real_ranks_show_the_release_that_moved_the_gradients(publish, search, tmp_path):
    publish(["SCALE = 1", "SCALE = 1", "SCALE = 1.05"])
    (tmp_path / "model.py").write_text(MODEL)
    ran = search("1.0", "1.2", "--keep", "torch", test=("--only", "framework=torch", "workload=model:factory"))
    assert "toy 1.2 moved the gradients: good 1.1, bad 1.2" in ran.out, ran.err
    assert "relative difference 0.093 on the batches of step 1" in ran.out
