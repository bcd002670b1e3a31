"""``bisect --bug`` and ``history``.

The default tests build real environments around a stand-in for torch, and replace only the reproduction: it reports
what the stand-in's release says. Those marked ``stacks`` run the real thing.
"""

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from repro import catalogue, reproductions
from repro.core.errors import CannotRun
from repro.core.outcome import Attempt, Verdict
from repro.matrix import bug_probe
from repro.report.history import MARKS
from repro.versions import history
from repro.versions.trial import Result

BUG = "weight-stashing-inplace"  # from torch 1.5
DOCS = Path(__file__).parents[2] / "docs" / "bisect.md"


@pytest.fixture
def torches(index, monkeypatch):
    """Publishes torch 1.4, 1.5, ..., each with a word for what its reproduction shows. Returns the runs so far."""
    runs = []

    def reproduce(bug, *, python, **options):
        said = subprocess.run([python, "-c", "import torch; print(torch.SHOWS)"], capture_output=True, text=True)
        if said.returncode:
            raise CannotRun(said.stderr)
        shows = said.stdout.strip()
        runs.append(shows)
        if shows == "interrupt" and runs.count(shows) == 1:
            raise KeyboardInterrupt
        verdict, seen = {
            "bug": (Verdict.CRASH, bug.id),
            "interrupt": (Verdict.CRASH, bug.id),
            "another-bug": (Verdict.CRASH, "unused-parameters"),
        }.get(shows) or (Verdict(shows), None)
        return SimpleNamespace(attempt=Attempt(verdict, shows), bug=seen, log="the ranks' output")

    def publish(*releases):
        index.publish("numpy", "1")
        for minor, shows in enumerate(releases, 4):
            index.publish("torch", f"1.{minor}.0", "import absent" if shows == "broken" else f"SHOWS = {shows!r}")
        return runs

    monkeypatch.setattr(bug_probe, "reproduce", reproduce)
    return publish


@pytest.mark.parametrize(
    ("releases", "expected"),
    [
        ("match match bug bug bug", (0, "boundary", "1.5.0", "1.6.0")),
        ("match match another-bug match bug", (0, "boundary", "1.7.0", "1.8.0")),
        ("match broken inconclusive mismatch bug", (0, "range", "1.4.0", "1.8.0")),
        ("hang hang bug bug bug", (0, "failure_changed", "1.5.0", "1.6.0")),
        ("bug bug bug bug bug", (1, "no_good_release", None, None)),
        ("unsupported unsupported bug bug bug", (1, "no_good_release", None, None)),
        ("unsupported match bug bug bug", (0, "boundary", "1.5.0", "1.6.0")),
        ("match match match match another-bug", (1, "no_bad_release", None, None)),
    ],
)
def test_a_known_bug_counts_only_its_own_signature(torches, command, releases, expected):
    torches(*releases.split())
    ran = command("bisect", "torch", "--good", "1.4.0", "--bad", "1.8.0", "--bug", BUG, "--confirm", 1)
    assert (ran.status, ran.json["conclusion"], ran.json["good"], ran.json["bad"]) == expected


def test_a_release_from_before_the_feature_is_not_built_and_is_not_good(torches, command, own_cache):
    torches(*["match"] * 7, "bug", "bug")
    ran = command("bisect", "torch", "--good", "1.4.0", "--bad", "1.12.0", "--bug", "static-graph-accumulation")
    assert (ran.status, ran.json["good"]) == (1, None)
    assert "there is no good release. torch 1.11.0 is bad, and 1.10.0 cannot run the test" in ran.out
    assert {stack.packages["torch"] for stack in own_cache.stacks()} == {"1.11.0", "1.12.0"}


def test_a_bad_end_that_cannot_express_the_bug_is_an_error(torches, command):
    torches("match", "unsupported")
    ran = command("bisect", "torch", "--good", "1.4.0", "--bad", "1.5.0", "--bug", BUG)
    assert ran.status == 3
    assert "cannot test the --bad end, torch==1.5.0: unsupported" in ran.err


def test_one_lightning_is_installed_under_a_name_that_has_always_been_its_own():
    probe = bug_probe.BugProbe(catalogue.find("static-graph-manual-unsynced"), 1)
    assert probe.companions("pytorch_lightning", ["torch==2.1.0"]) == ("numpy",)
    assert probe.companions("lightning", []) == ("torch", "numpy")
    assert probe.companions("torch", []) == ("pytorch-lightning", "numpy")


def test_history_that_agrees_with_the_catalogue_exits_0(torches, command):
    torches("match", "bug", "unsupported")
    ran = command("history", "--bug", BUG)
    assert ran.status == 0
    assert "| torch | 1.4.0 | 1.5.0 | 1.6.0 |" in ran.out
    assert f"| {BUG} | match | bug | n/a |" in ran.out
    assert "2 agree, 0 disagree, 1 untested" in ran.out
    assert [run["affected"] for run in ran.json["runs"]] == [False, True, True]


def test_history_marks_each_release_that_contradicts_the_catalogue(torches, command):
    torches("bug", "match", "another-bug", "bug")
    ran = command("history", "torch", "1.6.0", "1.4.0", "1.5.0", "--bug", BUG)
    assert ran.status == 1
    assert f"| {BUG} | bug! | match! | other! |" in ran.out
    assert f"{BUG} on 1.4.0: the catalogue expects no bug" in ran.out


def test_a_skip_in_history_is_not_a_pass(torches, command):
    torches("match", "broken")
    ran = command("history", "--bug", BUG)
    assert ran.status == 3
    assert f"{BUG} on 1.5.0: does not import: ModuleNotFoundError" in ran.out


def test_another_failure_does_not_show_that_a_bug_is_absent(torches, command):
    torches("hang", "bug")
    ran = command("history", "--bug", BUG)
    assert ran.status == 3
    assert "1 agree, 0 disagree, 1 untested" in ran.out


def test_an_interrupted_history_resumes(torches, command):
    runs = torches("match", "bug", "interrupt")
    assert command("history", "--bug", BUG).status == 130
    assert command("history", "--bug", BUG).status == 0
    assert runs == ["match", "bug", "interrupt", "interrupt"]


def test_history_refuses_a_package_without_known_bugs(torches, command):
    torches("match")
    ran = command("history", "numpy")
    assert ran.status == 2
    assert "no known bug depends on numpy" in ran.err


def documented():
    """Each cell of the history tables in the docs, as (package, version, bug, mark)."""
    for table in re.findall(r"^\| (?:torch|lightning|pytorch-lightning) +\| \d.*\n(?:\|.*\n)+", DOCS.read_text(), re.M):
        (package, *versions), _, *rows = (
            [cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
        yield from ((package, version, bug, mark) for bug, *marks in rows for version, mark in zip(versions, marks))


def test_the_catalogues_ranges_agree_with_the_table_in_the_docs():
    cells = list(documented())
    assert len({version for package, version, _, _ in cells if package == "torch"}) >= 8
    assert {bug.id for bug in history.known_for("torch")} <= {bug for _, _, bug, _ in cells}
    for package, version, bug, mark in cells:
        affected = next(each for each in catalogue.find(bug).affected if each.package == package)
        agreeing = [Result.BAD] if affected.covers(version) else [Result.GOOD, Result.CHANGED]
        allowed = [MARKS[result] for result in (*agreeing, Result.UNSUPPORTED, Result.SKIPPED)]
        assert mark in allowed, (package, version, bug)


@pytest.mark.stacks
@pytest.mark.parametrize(
    ("search", "expected"),
    [
        ("torch --good 1.4.0 --bad 1.11.0 --bug weight-stashing-inplace", ("boundary", "1.4.0", "1.5.0")),
        (
            "lightning --bad 2.5.0 --good 2.6.6 --bug static-graph-manual-unsynced --with torch==2.13.0",
            ("boundary", "2.6.0", "2.5.6"),
        ),
        (
            "lightning --bad 2.5.0 --good 2.6.6 --keep torch --only static_graph=true optimization=manual",
            ("boundary", "2.6.0", "2.5.6"),
        ),
        (
            "pytorch-lightning --bad 1.6.0 --good 1.9.5 --bug bagua-manual-optimization",
            ("boundary", "1.8.1", "1.8.0.post1"),
        ),
        ("torch --good 1.13.1 --bad 2.3.0 --bug static-graph-accumulation", ("no_good_release", None, None)),
    ],
)
def test_real_searches_find_the_known_boundaries(command, search, expected):
    found = command("bisect", *search.split()).json
    assert (found["conclusion"], found["good"], found["bad"]) == expected


@pytest.mark.stacks
def test_returned_null_is_last_seen_in_torch_2_1_2(command):
    script = reproductions.script("static-graph-accumulation").path
    ends = ("--bad", "1.13.1", "--good", "2.3.0")
    ran = command("bisect", "torch", *ends, "--with", "numpy", "--match", "returned NULL", "--", "python", script)
    assert "last seen in torch 2.1.2; in 2.2.0 the failure changed" in ran.out
