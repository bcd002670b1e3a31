import gc
import itertools
import tempfile

import psutil
import pytest

from repro.core.outcome import Verdict
from repro.launch.launcher import Launcher
from repro.matrix.prover import Prover
from repro.matrix.runner import run_cells
from repro.matrix.suites import load_suite


@pytest.mark.parametrize(
    "rounds",
    [pytest.param([10, 20], marks=pytest.mark.suites), pytest.param([324, 2676], marks=pytest.mark.soak)],
    ids=["30", "3000"],
)
def test_many_cells_have_no_flake_and_leave_nothing(tmp_path_factory, monkeypatch, rounds):
    scratch = tmp_path_factory.mktemp("soak")
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("TMPDIR", str(scratch))
    core = load_suite().cells()
    cells = itertools.cycle(core[index * 101 % len(core)] for index in range(len(core)))
    flakes, usage = [], []

    def finished(outcome):
        if not (outcome.as_expected and outcome.final.verdict is Verdict.MATCH):
            flakes.append(outcome)

    with Launcher() as launcher:
        prover, controller = Prover(launcher), psutil.Process()
        server = psutil.Process(launcher.preload().process.pid)
        for count in rounds:
            run_cells(launcher, prover, list(itertools.islice(cells, count)), 2, finished)
            gc.collect()
            held = len(server.children(recursive=True)), controller.num_fds(), server.num_fds()
            usage.append((*held, len(list(scratch.rglob("*"))), controller.memory_info().rss / 2**20))
    print("ranks, descriptors of the controller and the server, files, MiB:", usage)
    assert flakes == []
    assert usage[1][:4] == usage[0][:4]
    assert usage[1][4] - usage[0][4] < 10
