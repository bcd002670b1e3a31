"""Where --strict or --allow decides how a check ends, the terminal and the page say so, and why."""

import json
import sys

import pytest

from repro import catalogue
from repro.check.finding import Check, Doubt, Finding, Gap, Judgement, Resume
from repro.core.outcome import Verdict

FINDING = Finding(catalogue.find("unsharded-data"), "the same samples")
WARNING = Finding(catalogue.find("rank-local-buffer"), "a local buffer", warning=True)
GAP = Gap("the weight of each sample", Doubt.LOSS_UNREADABLE)
WARNED = Judgement(Verdict.MATCH, "no fault found", 1, warnings=(WARNING,))
DOUBTED = Judgement(Verdict.INCONCLUSIVE, "no fault found, but", 1, warnings=(WARNING,), gaps=(GAP,))
FAULTY = Judgement(Verdict.MISMATCH, "the same samples", 1, findings=(FINDING,), warnings=(WARNING,), gaps=(GAP,))
STRICT = "failed with exit status 1: --strict counts a warning as a fault (rank-local-buffer)"


@pytest.fixture
def ending_as(cli, monkeypatch, tmp_path):
    """Runs a command whose job is judged as given. Returns its exit status and the last paragraph that it printed."""

    def run(judged, command):
        launch = (sys.executable, "train.py")
        monkeypatch.setattr("repro.check.runs.check", lambda *_: Check(launch, judged))
        monkeypatch.setattr(
            "repro.cli.check_resume.check_resume", lambda *_: Check(launch, judged, resume=Resume(launch))
        )
        files = ["--json", tmp_path / "check.json", "--html", tmp_path / "check.html"]
        status, output, _ = cli(*command.split(), *files, "--", *launch)
        return status, " ".join(output.split("\n\n")[-1].split())

    return run


@pytest.mark.parametrize(
    ("judged", "command", "status", "said"),
    [
        (WARNED, "check --strict", 1, STRICT),
        (WARNED, "check-resume --strict", 1, STRICT),
        (DOUBTED, "check --strict", 1, STRICT),
        (FAULTY, "check --strict --allow unsharded-data", 1, STRICT),
        (DOUBTED, "check --allow loss-unreadable", 0, "passed with exit status 0: --allow accepts loss-unreadable"),
        (
            FAULTY,
            "check-resume --allow unsharded-data,loss-unreadable",
            0,
            "passed with exit status 0: --allow accepts unsharded-data, loss-unreadable",
        ),
        (
            FAULTY,
            "check --allow unsharded-data",
            3,
            "failed with exit status 3: --allow accepts unsharded-data, but not loss-unreadable",
        ),
        (
            FAULTY,
            "check --allow loss-unreadable",
            1,
            "failed with exit status 1: --allow accepts loss-unreadable, but not unsharded-data",
        ),
    ],
)
def test_the_answer_follows_the_exit_status(ending_as, show, tmp_path, judged, command, status, said):
    assert ending_as(judged, command) == (status, said)
    page = show(json.loads((tmp_path / "check.json").read_text()))
    assert page.inner_text("h1") == f"DDP check {'of a resume ' * ('resume' in command)}{said}"
    assert (page.inner_text("#verdict strong"), page.locator(".badge").count()) == (judged.verdict, 0)
    assert (tmp_path / "check.html").read_bytes() == (tmp_path / "page.html").read_bytes()


@pytest.mark.parametrize(
    ("judged", "command", "heading"), [(WARNED, "check", "✓ match"), (FAULTY, "check --strict", "≠ mismatch")]
)
def test_the_verdict_is_the_answer_where_no_option_decides(ending_as, show, tmp_path, judged, command, heading):
    assert "exit status" not in ending_as(judged, command)[1]
    assert show(tmp_path / "check.html").inner_text("h1") == f"DDP check {heading}"
