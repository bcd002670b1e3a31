"""Accents where Python may print only ASCII, as in a bare container or a batch job."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SAVED = Path(__file__).parents[1] / "data" / "results-format-1.json"
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
ASCII_STREAMS = {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}


def run(folder, variables, *arguments):
    command = [sys.executable, "-m", "repro", *arguments]
    return subprocess.run(command, cwd=folder, env={**os.environ, **variables}, capture_output=True, encoding="utf-8")


@pytest.mark.parametrize("variables", [ASCII_LOCALE, ASCII_STREAMS], ids=["locale", "streams"])
def test_explain_gives_the_cause_of_a_log_with_accents(variables, tmp_path):
    (tmp_path / "été.log").write_text(
        'Traceback (most recent call last):\n  File "/home/zoé/fit.py", line 3, in main\n'
        "RuntimeError: Expected to mark a variable ready only once.\n",
        encoding="utf-8",
    )
    done = run(tmp_path, variables, "explain", "été.log", "--json", "trouvé.json")
    assert (done.returncode, done.stderr) == (0, "")
    assert r"/home/zo\xe9/fit.py:3" in done.stdout
    assert json.loads((tmp_path / "trouvé.json").read_text())["first_failure"]["location"] == "/home/zoé/fit.py:3"


def test_a_report_spells_an_accent_as_an_escape(tmp_path):
    (tmp_path / "results.json").write_text(json.dumps({**json.loads(SAVED.read_text()), "suite": "modèle"}))
    done = run(tmp_path, ASCII_LOCALE, "report", "results.json")
    assert (done.returncode, r"mod\xe8le" in done.stdout) == (0, True)


@pytest.mark.launches
def test_a_matrix_runs_with_accents_in_its_file_and_its_temporary_folder(tmp_path):
    (tmp_path / "été.yaml").write_text("suites: {modèle: {framework: torch}}", encoding="utf-8")
    (tmp_path / "zoé").mkdir()
    variables = {**ASCII_LOCALE, "TMPDIR": str(tmp_path / "zoé")}
    done = run(tmp_path, variables, "matrix", "--matrix", "été.yaml", "--backend", "gloo", "--html", "été.html")
    assert (done.returncode, "1 match" in done.stdout) == (0, True), done.stderr
    assert "modèle" in (tmp_path / "été.html").read_text(encoding="utf-8")


def test_a_stored_path_that_the_locale_cannot_open_is_an_error_with_advice(tmp_path):
    document = {**json.loads(SAVED.read_text()), "arguments": ["--matrix", "modèle.yaml"]}
    (tmp_path / "results.json").write_text(json.dumps({"format": 1, "kind": "matrix", **document}))
    done = run(tmp_path, ASCII_LOCALE, "matrix", "--resume", "results.json")
    assert done.returncode == 3
    assert r"ascii cannot spell 'mod\xe8le.yaml'. Set PYTHONUTF8=1" in done.stderr
