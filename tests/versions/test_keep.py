"""``--keep``, and the probes that need a real torch beside a toy package."""

import zipfile

import pytest

from repro.check.bisecting import CheckProbe
from repro.core.cell import Cell
from repro.matrix.cell_probe import CellProbe
from repro.versions.environments import Builder
from repro.versions.kept import KeptPackages
from repro.versions.resolve import Request

WORK = "import heavy\ndef work(): assert heavy.part.VERSION == {!r}"
ENDS = ("bisect", "toy", "--good", "1.0", "--bad", "1.2", "--confirm", 1)
SCRIPT = """
import torch, toy
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(torch.distributed.get_rank())
for _ in range(3):
    optimizer.zero_grad()
    toy.forward(model)(torch.randn(4, 2)).square().mean().backward()
    optimizer.step()
"""


@pytest.fixture
def heavy(index, wheel, tmp_path, monkeypatch):
    """The user's own build, which no index has. The index has another, which cannot be fetched."""
    own = tmp_path / "own"
    zipfile.ZipFile(wheel(tmp_path, "heavy", "2.0+mine", "import part", requires=["part"])).extractall(own)
    zipfile.ZipFile(wheel(tmp_path, "part", "7")).extractall(own)
    (own / "heavy-2.0+mine.dist-info/entry_points.txt").write_text("[console_scripts]\nheavy-run = toy:work\n")
    monkeypatch.syspath_prepend(own)
    index.status[index.publish("heavy", "3.0").name] = 500
    return own


def test_a_kept_package_is_lent_with_its_dependencies_and_commands(index, heavy, command, own_cache):
    index.publish("toy", "1.0", WORK.format("7"), requires=["heavy>=2"])
    index.publish("toy", "1.1", WORK.format("7"), requires=["heavy>=3"])
    index.publish("toy", "1.2", WORK.format("8"), requires=["heavy"])
    before = sorted(heavy.rglob("*.py"))
    ran = command(*ENDS, "--keep", "Heavy", "--", "heavy-run")
    assert (ran.json["conclusion"], ran.json["between"]) == ("range", ["1.1"]), ran.err
    assert "toy==1.1 depends on heavy>=3" in ran.err
    assert "kept heavy 2.0+mine" in ran.out
    assert [list(stack.packages) for stack in own_cache.stacks()] == [["toy"], ["toy"]]
    assert not list(own_cache.downloads.rglob("heavy*"))
    own_cache.clear(print)
    assert sorted(heavy.rglob("*.py")) == before


@pytest.mark.parametrize(("name", "said"), [("toy", "which the search or --with chooses"), ("absent", "not installed")])
def test_what_cannot_be_kept_is_refused(index, command, name, said):
    for version in ("1.0", "1.2"):
        index.publish("toy", version)
    ran = command(*ENDS, "--keep", name, "--", "true")
    assert (ran.status, said in ran.err) == (2, True)


@pytest.fixture
def beside_torch(index):
    def build(code):
        index.publish("toy", "1.0", code)
        builder, kept = Builder(), KeptPackages.checked(["torch"], taken=[])
        return builder.built(builder.plan(Request(("toy==1.0",), kept.python, kept=kept)))

    return build


def test_a_cell_is_judged_without_its_fix_beside_the_users_torch(beside_torch, tmp_path):
    cell = Cell().changed({"framework": "torch", "static_graph": True, "accumulate_grad_batches": 2})
    with beside_torch("") as stack:
        seen = CellProbe(cell, 120).run(stack, "toy", tmp_path / "log")
    assert (seen.result, seen.symptom) == ("bad", "crash"), seen


def test_an_inconclusive_check_is_a_skip(beside_torch, tmp_path):
    with beside_torch("") as stack:
        seen = CheckProbe(["python", "-c", "import toy"], 3, 120).run(stack, "toy", tmp_path / "log")
    assert (seen.result, "not distributed" in seen.detail) == ("skipped", True)


@pytest.mark.suites
def test_a_check_finds_the_release_that_made_a_script_silently_wrong(index, command, tmp_path):
    index.publish("toy", "1.0", "def forward(model): return model")
    index.publish("toy", "1.2", "def forward(model): return model.module")
    (tmp_path / "train.py").write_text(SCRIPT)
    launch = ("torchrun", "--nproc-per-node", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "train.py")
    ran = command(*ENDS, "--keep", "torch", "--check", "--", *launch)
    assert (ran.json.get("conclusion"), "forward-bypasses-ddp" in ran.out) == ("boundary", True), ran.err
