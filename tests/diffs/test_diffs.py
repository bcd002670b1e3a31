"""``bugs --diff`` prints what ``patch`` applies, or says why not. test_proof.py shows that the changes are right."""

import sys

import pytest
from patched_copies import apply, change_of, copy_files, diff_of

from repro import catalogue, diffs
from repro.core.errors import CannotRun
from repro.diffs.change import DDP
from repro.diffs.edits import After, Before, Place, Reword, SourceDiffers, Under
from repro.diffs.regression import DDP_SUITE

STATIC = "static-graph-accumulation"
SOURCE = """\
class Shop:
    def sell(self, count):
        # In cents.
        total = price(
            count
        )
        return total
"""
TOTAL = Place("Shop.sell", "total =")


@pytest.fixture
def own_torch(proven_stack, tmp_path, monkeypatch):
    """The command takes its context from a copy of DDP's file, which this returns."""
    copy_files(STATIC, tmp_path)
    monkeypatch.setattr(diffs, "torch_folder", lambda: tmp_path)
    return tmp_path / DDP


@pytest.mark.parametrize("bug_id", diffs.available())
def test_each_diff_applies_and_reverts(proven_stack, cli, tmp_path, bug_id):
    change = change_of(bug_id)
    copy_files(bug_id, tmp_path)
    before = {path: (tmp_path / path).read_text() for path in change.edits}
    status, diff, errors = cli("bugs", bug_id, "--diff")
    assert (status, errors) == (0, "")

    apply(diff, tmp_path)
    for path, edits in change.edits.items():
        after = (tmp_path / path).read_text()
        compile(after, path, "exec")
        assert all(edit.is_made(after) for edit in edits)
    assert (tmp_path / change.regression.path).read_text() == change.regression.source
    compile(change.regression.source, change.regression.path, "exec")

    apply(diff, tmp_path, "--reverse")
    assert {path: (tmp_path / path).read_text() for path in change.edits} == before


@pytest.mark.parametrize("order", [1, -1])
def test_all_diffs_apply_together(proven_stack, tmp_path, order):
    for bug_id in diffs.available()[::order]:
        copy_files(bug_id, tmp_path)
        apply(diff_of(bug_id), tmp_path)
    assert len(list(tmp_path.rglob("test_*.py"))) == len(diffs.available())
    for file in tmp_path.rglob("*.py"):
        compile(file.read_text(), file, "exec")


def test_a_file_that_has_the_change_is_named(own_torch, cli, tmp_path):
    apply(cli("bugs", STATIC, "--diff")[1], tmp_path)
    status, output, errors = cli("bugs", STATIC, "--diff")
    assert (status, output) == (2, "")
    assert f"{own_torch} has this change already" in errors


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("def _pre_forward(", "def _before(", "it has no DistributedDataParallel._pre_forward"),
        ("self.static_graph = False", "self.static_graph = None", "has 0 statements that begin"),
        ("class _DDPSink(", "class _DDPSink((", "line "),
    ],
)
def test_source_that_has_changed_gets_an_error_and_no_diff(own_torch, cli, old, new, cause):
    own_torch.write_text(own_torch.read_text().replace(old, new))
    status, output, errors = cli("bugs", STATIC, "--diff")
    assert (status, output) == (3, "")
    for part in (f"{own_torch} is too different", cause, "with torch 2.13.0 installed"):
        assert part in errors


def test_a_missing_file_gets_an_error(own_torch, cli):
    own_torch.unlink()
    status, _, errors = cli("bugs", STATIC, "--diff")
    assert (status, "No such file" in errors) == (3, True)


def test_a_missing_torch_gets_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(CannotRun, match="the installed torch, and there is none"):
        diffs.torch_folder()


def label_as(release, folder):
    (folder / f"torch-{release}.dist-info").mkdir()
    (folder / f"torch-{release}.dist-info" / "METADATA").write_text(f"Name: torch\nVersion: {release}\n")


@pytest.mark.parametrize(
    ("release", "result"),
    [
        ("2.13.0+cpu", "On torch 2.13.0, on CPU, it fails before this change and passes after it."),
        ("2.16.0", "No result is recorded for torch 2.16.0: run it before and after this change."),
        (None, "No result is recorded for this source: run it before and after this change."),
    ],
)
def test_the_test_plan_speaks_of_the_source_that_it_was_printed_for(own_torch, cli, tmp_path, release, result):
    if release:
        label_as(release, tmp_path)
    message = cli("bugs", STATIC, "--diff")[1].partition("--- a/")[0]
    assert result in message.splitlines()
    assert ("2.13" in message) == (release == "2.13.0+cpu")
    assert f"It belongs in\n{DDP_SUITE}\n" in message


def test_a_release_without_the_bug_gets_no_diff(own_torch, cli, tmp_path):
    label_as("1.10.2", tmp_path)
    status, output, errors = cli("bugs", STATIC, "--diff")
    assert (status, output) == (2, "")
    assert "the installed torch is 1.10.2" in errors


@pytest.mark.parametrize(
    ("bug_id", "reason"),
    [
        ("unsharded-data", "it comes from a script"),
        ("unused-parameters", "a setting of your own script"),
        ("static-graph-manual-unsynced", "fixed upstream in Lightning 2.6.0"),
        ("join-sparse-gradient", "lies in torch's C++"),
        ("checkpoint-ready-twice", "torch documents"),
        ("join-comm-hook", "torch documents that a comm hook must do the dividing"),
        ("join-zero-stale-shard", "torch documents that the gradients must be set"),
        ("join-zero-accumulation", "breaks the joinables that come after it"),
        ("trainer-loss-scale", "needs a change of its own"),
        ("python-reducer-join", "no change to upstream's source has been proven"),
    ],
)
def test_a_bug_without_a_diff_is_refused_with_its_reason(cli, bug_id, reason):
    status, output, errors = cli("bugs", bug_id, "--diff")
    assert (status, output) == (2, "")
    assert reason in errors
    assert f"ddp-repro bugs {bug_id}" in errors


def test_each_diff_is_of_a_known_bug_that_gives_no_reason_to_have_none():
    assert [bug_id for bug_id in diffs.available() if catalogue.find(bug_id).no_diff] == []


def test_without_a_bug_it_lists_those_that_have_a_diff(cli):
    status, _, errors = cli("bugs", "--diff")
    assert (status, STATIC in errors) == (2, True)


@pytest.mark.parametrize(
    ("edit", "body"),
    [
        (Before(TOTAL, "check()"), ["check()", "# In cents.", "total = price(", "    count", ")"]),
        (After(TOTAL, "check()"), ["# In cents.", "total = price(", "    count", ")", "check()"]),
        (Under(TOTAL, "if count:"), ["# In cents.", "if count:", "    total = price(", "        count", "    )"]),
        (Reword(TOTAL, "cost(", old="price("), ["# In cents.", "total = cost(", "    count", ")"]),
    ],
)
def test_an_edit_takes_its_place_and_indent_from_the_source(edit, body):
    edited = edit.make(SOURCE)
    assert edited.splitlines()[2:-1] == [" " * 8 + line for line in body]
    assert (edit.is_made(SOURCE), edit.is_made(edited)) == (False, True)


def test_an_edit_that_fits_two_places_is_not_guessed():
    with pytest.raises(SourceDiffers, match="has 2 statements"):
        After(TOTAL, "check()").make(SOURCE.replace("return total", "total = 1"))
