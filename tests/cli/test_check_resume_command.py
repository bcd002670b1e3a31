"""What ``check-resume`` makes of its command line, before it starts a job."""

import sys
from pathlib import Path

import pytest

from repro.check.finding import Check, Judgement, Resume
from repro.core.outcome import Verdict

LAUNCH = ("--", sys.executable, "train.py")


@pytest.fixture
def resumed_by(cli, monkeypatch):
    def check_resume(command, then, *others):
        given.append(list(then))
        return Check(tuple(command), Judgement(Verdict.MATCH, "no fault found"), resume=Resume(tuple(then)))

    def run(*options):
        assert cli("check-resume", *options, *LAUNCH)[0] == 0
        return given.pop()

    given = []
    monkeypatch.setattr("repro.cli.check_resume.check_resume", check_resume)
    return run


def test_without_then_the_same_command_resumes(resumed_by):
    assert resumed_by() == [sys.executable, "train.py"]


def test_then_is_split_as_a_shell_would(resumed_by):
    assert resumed_by("--then", "env train.py  --from 'my run'") == ["env", "train.py", "--from", "my run"]


@pytest.mark.parametrize(
    "line", ["RESUME=1 python t.py", "cd run && python t.py", "python t.py $(ls)", "python \\\n t"]
)
def test_a_line_that_needs_a_shell_gets_one(line, resumed_by):
    assert resumed_by("--then", line) == ["bash", "-c", line]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (["--then", " "], "--then is empty"),
        (["--then", "python 'train.py"], "--then: no closing quotation"),
        (["--then", "torchrnu train.py"], "--then: the command 'torchrnu' does not exist"),
        (["--unshielded", "--checkpoint", "2"], "--checkpoint cannot choose"),
    ],
)
def test_a_mistake_is_refused_before_any_launch(options, error, cli):
    status, _, errors = cli("check-resume", *options, *LAUNCH)
    assert status == 2
    assert error in errors


def test_a_result_replaces_its_like_but_no_file_that_the_resume_reads(resumed_by, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        resumed_by("--json", "result.json", "--html", "result.html")
    Path("config.json").touch()
    status, _, errors = cli("check-resume", "--json", "config.json", "--then", "env --config=config.json", *LAUNCH)
    assert status == 2
    assert "would overwrite config.json" in errors
