"""--strict and --allow change the exit status, and never the verdict or what is shown."""

import dataclasses

import pytest

from repro import catalogue
from repro.check.acceptance import Acceptance
from repro.check.finding import Check, Doubt, Finding, Gap, Judgement
from repro.check.progress import StepReporter
from repro.core.errors import BadInput
from repro.core.events.nodes import NodeState
from repro.core.events.process import Heartbeat, Place, Status
from repro.core.outcome import Verdict
from repro.report import check_json, check_text, html

FINDING = Finding(catalogue.find("unsharded-data"), "the same samples")
WARNING = Finding(catalogue.find("rank-local-buffer"), "a local buffer", warning=True)
GAP = Gap("the weight of each sample", Doubt.LOSS_UNREADABLE)
WARNED = Judgement(Verdict.MATCH, "no fault", 1, warnings=(WARNING,))
DOUBTED = Judgement(Verdict.INCONCLUSIVE, "no fault, but", 1, gaps=(GAP,), not_checked=(GAP.text,))
ALL = Judgement(Verdict.MISMATCH, "same", 1, 2, (FINDING,), (GAP.text,), warnings=(WARNING,), gaps=(GAP,))


@pytest.mark.parametrize(
    ("judged", "allowed", "strict", "status"),
    [
        (WARNED, [], False, 0),
        (WARNED, [], True, 1),
        (WARNED, ["rank-local-buffer"], True, 0),
        (DOUBTED, ["local-sgd"], False, 3),
        (DOUBTED, ["loss-unreadable"], True, 0),
        (ALL, ["loss-unreadable"], False, 1),
        (ALL, ["unsharded-data"], False, 3),
        (ALL, ["unsharded-data, loss-unreadable"], False, 0),
        (ALL, ["unsharded-data", "loss-unreadable"], True, 1),
        (Judgement(Verdict.CRASH, "raised", findings=(Finding(None, "raised"),)), ["other-gap"], False, 1),
        (Judgement(Verdict.INCONCLUSIVE, "not distributed"), ["nothing-compared"], False, 3),
    ],
)
def test_the_exit_status_follows_what_is_not_allowed(judged, allowed, strict, status):
    assert Acceptance.of(allowed, strict).exit_status(judged) == status


def test_what_is_allowed_is_still_shown_and_still_sets_the_verdict():
    check, acceptance = Check(("train",), ALL), Acceptance.of(["unsharded-data,loss-unreadable,not-finite"], False)
    text, document = check_text.render(check, acceptance), check_json.document(check, acceptance)
    assert text.startswith("mismatch: the same samples")
    assert "warning: a local buffer" in text
    assert "the weight of each sample [loss-unreadable]" in text
    assert text.endswith("passed with exit status 0: --allow accepts unsharded-data, loss-unreadable")
    assert (document["verdict"], document["allowed"]) == ("mismatch", ["unsharded-data", "loss-unreadable"])
    assert document["warnings"][0].keys() == document["findings"][0].keys()
    page = html.page(document)
    for shown in ("unsharded-data (allowed)", "warning: rank-local-buffer", "[loss-unreadable, allowed]"):
        assert shown in page


def test_a_misspelt_id_is_refused_with_the_nearest():
    with pytest.raises(BadInput, match="Did you mean 'unsharded-data'"):
        Acceptance.of(["unsharded_data"], False)


def test_no_gap_has_the_id_of_a_bug():
    assert not any(catalogue.known(str(doubt)) for doubt in Doubt)


def test_progress_names_the_first_and_last_steps_and_a_long_wait():
    lines = []
    reporter = StepReporter(lines.append, 4)
    idle = NodeState((), 0, (), 0, False, False, False, None, 0.0, 0)
    reporter.update(idle, 21)
    for steps, seconds in [(0, 22), (1, 23), (2, 24), (2, 27), (2, 48), (4, 49), (4, 50)]:
        running = (Heartbeat(Status(steps=steps), Place(location="train.py:7")),)
        reporter.update(dataclasses.replace(idle, running=running), seconds)
    assert lines == [
        "waiting for the ranks to start (21 s)",
        "optimizer step 1 of 4 (23 s)",
        "optimizer step 2 of 4 (27 s)",
        "waiting for optimizer step 3, at train.py:7 (48 s)",
        "optimizer step 4 of 4 (49 s)",
    ]
