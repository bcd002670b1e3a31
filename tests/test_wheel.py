"""The editable install that the other tests use would hide a file that the wheel lacks."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.launches

RUN = "import sys, _ddp_repro_entry as entry; status = entry.main(); print(sys.modules['repro'].__file__); exit(status)"


def test_the_wheel_runs_the_default_matrix_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    only = "static_graph=true accumulate_grad_batches=2 checkpointing=none optimization=automatic precision=32"
    done = subprocess.run(
        [sys.executable, "-c", RUN, "matrix", "--html", "page.html", "--only", *only.split()],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert "2 cells: 2 match with fixes" in done.stdout, done.stderr
    assert done.stdout.splitlines()[-1] == str(tmp_path / "site" / "repro" / "__init__.py")
    assert "Fixes cure all 2." in (tmp_path / "page.html").read_text()
