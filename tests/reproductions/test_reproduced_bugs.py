"""Every reproduction fails as its report says, and matches one device once fixed: today, and on its own stack."""

import contextlib
import json
import re
import subprocess
import sys

import pytest

from repro import catalogue, cli, reproductions
from repro.core.outcome import Verdict
from repro.matrix.reproduce import reproduce, requirements
from repro.versions.environments import stack

ASSERT = "crash: .*expect_autograd_hooks_ INTERNAL ASSERT FAILED"
TWICE = "crash: .*Expected to mark a variable ready only once"
UNFINISHED = "crash: .*Expected to have finished reduction in the prior iteration"
REWORDED = "crash: .*LightningModule has parameters that were not used"
CHANGED = "crash: .*training graph has changed"
SCALED = "mismatch: gradients differ from one device from optimizer step 1"
APART = "mismatch: .* from optimizer step 6"
MATCH = "match"

# Written out here, so that a wrong prediction in a script or in the catalogue cannot pass by agreeing with itself.
TODAY = {
    "bagua-manual-optimization": {"report": "unsupported: needs", "automatic": "unsupported: needs"},
    "checkpoint-ready-twice": {
        "shared-block": TWICE,
        "find-unused": TWICE,
        "non-reentrant": MATCH,
        "static-graph": MATCH,
        "static-graph-accumulating": ASSERT,
    },
    "join-optimizer-state": {"scaler": APART, "adam": APART, "scheduler": APART, "plain-sgd": MATCH},
    "multi-optimizer-unused-parameters": {
        "detach": REWORDED,
        "toggle": REWORDED,
        "two-losses": REWORDED,
        "find-unused": MATCH,
    },
    "static-graph-accumulation": {
        "report": ASSERT,
        "main-thread": ASSERT,
        "lightning": ASSERT,
        "no-static-graph": MATCH,
        "no-accumulation": MATCH,
        "batch-size-3": ASSERT,
    },
    "static-graph-changed": {"layer-joins": CHANGED, "layer-leaves": CHANGED},
    "static-graph-manual-unsynced": {"report": MATCH, "automatic": MATCH, "no-static-graph": MATCH},
    "trainer-loss-scale": {"report": SCALED, "no-accumulation": SCALED, "no-loss-kwargs": MATCH},
    "unused-parameters": {
        "torch": UNFINISHED,
        "lightning": REWORDED,
        "one-rank": "crash: rank 1: .*finished reduction",
    },
    "weight-stashing-inplace": {
        "report": "crash: .*modified by an inplace operation",
        "swap-data": "mismatch: gradients differ from one device from optimizer step 2",
        "copy-into-data": MATCH,
    },
}
# Where the report's own stack differs from today's.
ORIGINALLY = {
    "bagua-manual-optimization": {"report": "crash: .*AttributeError: can't set attribute$", "automatic": MATCH},
    "static-graph-accumulation": {
        "report": "crash: .*SystemError: <built-in method run_backward .* returned NULL without setting an error$",
        "batch-size-3": MATCH,
    },
    "static-graph-manual-unsynced": {"report": "mismatch: ranks hold different gradients from optimizer step 1"},
}
WITHOUT_ORIGINAL = ("join-optimizer-state", "static-graph-changed", "trainer-loss-scale")
WITH_ORIGINAL = [bug_id for bug_id in TODAY if bug_id not in WITHOUT_ORIGINAL]


def each(bug_ids, scope=None):
    """With underscores, so that ``-k static_graph`` selects them."""
    return pytest.mark.parametrize("bug_id", bug_ids, ids=lambda bug_id: bug_id.replace("-", "_"), scope=scope)


def assert_seen(seen, wanted):
    assert list(seen) == list(wanted)
    assert {name: text for name, text in seen.items() if not re.match(wanted[name], text, re.DOTALL)} == {}


def verdicts(found):
    return {outcome.variant.name: f"{outcome.attempt.verdict}: {outcome.attempt.reason}" for outcome in found.outcomes}


@contextlib.contextmanager
def original_python(bug_id):
    wanted = catalogue.find(bug_id).original
    with stack(wanted.requirements, python=wanted.python, as_of=wanted.as_of) as python:
        yield python


def run_alone(python, bug_id, folder, *variant):
    """A copy of the script, away from the package, as in an upstream issue."""
    script = folder / "pasted.py"
    script.write_text(reproductions.script(bug_id).path.read_text())
    return subprocess.run([python, script, *variant], cwd=folder, capture_output=True, text=True, timeout=600)


def test_the_static_graph_assert_is_known_as_old_torch_spaces_it():
    assert catalogue.find("static-graph-accumulation").signed("expect_autograd_hooks_INTERNAL ASSERT FAILED at")


def test_the_table_covers_every_reproduction():
    assert tuple(TODAY) == reproductions.available()
    assert [bug_id for bug_id in TODAY if catalogue.find(bug_id).original] == WITH_ORIGINAL


@each(TODAY)
def test_fails_as_reported(launcher, bug_id):
    found = reproduce(catalogue.find(bug_id), launcher=launcher)
    assert_seen(verdicts(found), TODAY[bug_id])
    assert found.bug == (bug_id if found.attempt.verdict in (Verdict.CRASH, Verdict.MISMATCH) else None)
    warned = [outcome.variant.name for outcome in found.outcomes if outcome.warned]
    assert warned == (["find-unused"] if bug_id == "multi-optimizer-unused-parameters" else [])
    assert found.as_expected


@each([bug_id for bug_id in TODAY if bug_id != "bagua-manual-optimization"])
def test_matches_one_device_once_fixed(launcher, bug_id):
    found = reproduce(catalogue.find(bug_id), fix=True, launcher=launcher)
    assert_seen(verdicts(found), dict.fromkeys(TODAY[bug_id], MATCH))
    assert not any(outcome.warned for outcome in found.outcomes)
    assert found.as_expected


def test_static_graph_script_runs_alone(tmp_path):
    ran = run_alone(sys.executable, "static-graph-accumulation", tmp_path)
    assert ran.returncode == 1
    assert "expect_autograd_hooks_ INTERNAL ASSERT FAILED" in ran.stderr


@pytest.mark.suites
def test_a_script_alone_reports_a_silent_mismatch(tmp_path):
    ran = run_alone(sys.executable, "weight-stashing-inplace", tmp_path, "swap-data")
    assert ran.returncode == 1
    assert "rank 0: mismatch" in ran.stdout


# Module scope runs the tests of one stack together, so a small cache need not build it twice.
@pytest.mark.stacks
@each(WITH_ORIGINAL, scope="module")
@pytest.mark.parametrize("flags", [(), ("--fix",)], ids=["unfixed", "fixed"])
def test_on_the_original_stack(bug_id, flags, tmp_path):
    status = cli.main(["run", bug_id, "--original", *flags, "--json", str(tmp_path / "run.json")])
    result = json.loads((tmp_path / "run.json").read_text())
    wanted = dict.fromkeys(TODAY[bug_id], MATCH) if flags else {**TODAY[bug_id], **ORIGINALLY.get(bug_id, {})}
    assert_seen({each["variant"]: f"{each['verdict']}: {each['reason']}" for each in result["variants"]}, wanted)
    assert (status, result["bug"]) == (0, None if flags else bug_id)
    assert f"torch=={result['environment']['torch'].partition('+')[0]}" in catalogue.find(bug_id).original.requirements
    assert any("native layer" in note for note in result["notes"]) == (bug_id == "bagua-manual-optimization")


@pytest.mark.stacks
@each(WITH_ORIGINAL, scope="module")
def test_script_runs_alone_on_the_original_stack(bug_id, tmp_path):
    with original_python(bug_id) as python:
        ran = run_alone(python, bug_id, tmp_path)
    bug = catalogue.find(bug_id)
    assert ran.returncode == 1
    assert bug.signed(ran.stderr) if bug.signatures else ": mismatch" in ran.stdout, ran.stderr


@pytest.mark.stacks
def test_the_stack_is_the_one_in_the_checkpoint_reports_traceback():
    bug = catalogue.find("checkpoint-ready-twice")
    with original_python(bug.id) as python:
        log = reproduce(bug, python=python, first_variant_only=True).log
    for file, line in (("_tensor.py", 626), ("autograd/__init__.py", 347), ("autograd/graph.py", 823)):
        assert f'torch/{file}", line {line},' in log


@pytest.mark.stacks
@pytest.mark.parametrize(
    ("bug_id", "release"),
    [("bagua-manual-optimization", "pytorch-lightning==1.8.1"), ("weight-stashing-inplace", "torch==1.4.0")],
)
def test_the_neighbouring_release_matches_with_and_without_the_fix(bug_id, release):
    bug = catalogue.find(bug_id)
    others = [need for need in requirements(bug) if need != release.partition("==")[0]]
    with stack([release, *others], python=bug.original.python) as python:
        for fix in (False, True):
            found = reproduce(bug, fix=fix, python=python)
            assert (found.attempt.verdict, found.as_expected) == (Verdict.MATCH, True), verdicts(found)
