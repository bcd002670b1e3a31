"""An answer says what ran and claims no more, in the terminal and on the page."""

import contextlib
import json
from pathlib import Path

import documents
import pytest
from documents import MARKUP

from repro.cli import ranks
from repro.matrix.suites import load_suite

HEALTHY = ["checkpointing=none", "accumulate_grad_batches=1"]
ONLY = "the cells that --only leaves out"


@pytest.fixture
def answers(show, cli, tmp_path):
    """The page's line about what ran, and its headline. The terminal must say the same."""

    def read(document):
        page = show(document)
        ran, answer = page.inner_text("#ran").removeprefix("DDP matrix: suite "), page.inner_text("h1")
        printed = " ".join(cli("report", tmp_path / "results.json")[1].split())
        assert (ran in printed, answer in printed) == (True, True), printed
        return ran.partition(" on torch")[0], answer

    return read


def matches(number, **fields):
    cells = load_suite().cells(HEALTHY)[:number]
    return {**documents.of_cells(cells), "suite": "core", "arguments": [], **fields}


@pytest.mark.parametrize(
    ("fields", "ran", "not_run"),
    [
        ({}, "core", ""),
        ({"arguments": ["--only", *HEALTHY]}, f"core (--only {' '.join(HEALTHY)})", f" Not run: {ONLY}."),
        ({"shard": {"index": 2, "count": 4, "selection": ""}}, "core, shard 2/4", " Not run: 3 other shards."),
        ({"planned": 324}, "core", " Not run: 321 cells that this unfinished run did not reach."),
        ({"arguments": ["--matrix", "<b>my.yaml", "--suite", "core"]}, "core (--matrix '<b>my.yaml')", ""),
        ({"arguments": ["--expect", "match", "--with", "torch==2.0"]}, "core (--expect match --with torch==2.0)", ""),
    ],
)
def test_a_run_without_a_failure_speaks_only_for_its_cells(answers, fields, ran, not_run):
    assert answers(matches(3, **fields)) == (
        ran,
        f"No failure in the 3 cells that ran on this stack: 3 match.{not_run}",
    )


@pytest.mark.parametrize(
    ("verdicts", "answer"),
    [
        (["match", "inconclusive"], "No failure in the 2 cells that ran on this stack: 1 match, 1 inconclusive."),
        (["match", "hang"], "1 of 2 cells fails on this stack: 1 hang. No known bug explains 1."),
        ([], "Nothing was proved on this stack: no cell ran."),
    ],
)
def test_an_unsupported_cell_does_not_count_as_one_that_ran(answers, verdicts, answer):
    document = matches(len(verdicts) + 1)
    for result, verdict in zip(document["results"], [*verdicts, "unsupported"]):
        result["verdict"] = verdict
    assert answers(document)[1] == f"{answer} Not run: 1 unsupported cell."


def test_a_run_that_proved_nothing_does_not_end_in_green(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    document, green = matches(1), {}
    for verdict in "match", "unsupported":
        document["results"][0]["verdict"] = verdict
        (tmp_path / "results.json").write_text(json.dumps(document))
        green[verdict] = "\x1b[1;32m" in cli("report", tmp_path / "results.json")[1]
    assert green == {"match": True, "unsupported": False}


def test_the_selection_outlasts_shards_a_merge_and_a_resume(cli, launcher, tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "launcher_for", lambda *_: contextlib.nullcontext(launcher))
    monkeypatch.chdir(tmp_path)
    Path("m.yaml").write_text("suites: {s: {framework: torch, static_graph: [no, yes], buckets: [one, many]}}")
    flags, heading = "--matrix m.yaml --only buckets=one", "Suite s (--matrix m.yaml --only buckets=one)"

    def said(command):
        status, output, errors = cli(*command.split())
        assert status == 0, errors
        return " ".join(output.split())

    for index in 1, 2:
        shard = said(f"matrix {flags} --shard {index}/2 --json {index}.json")
        assert shard.startswith(f"{heading}, shard {index}/2 on torch")
        assert f"Not run: 1 other shard; {ONLY}." in shard
    merged = said("merge 1.json 2.json --json all.json")
    document = json.loads(Path("all.json").read_text())
    Path("part.json").write_text(json.dumps({**document, "results": document["results"][:1]}))
    resumed = said("matrix --resume part.json --html page.html")
    for text in merged, resumed, Path("page.html").read_text(encoding="utf-8"):
        assert f"{heading.removeprefix('Suite')} on torch" in text
        assert f"2 match. Not run: {ONLY}." in text
    assert said("compare all.json part.json").count(heading) == 2


def test_a_hunt_names_its_selection(answers):
    document = {**documents.hunted(), "arguments": ["--only", "framework=torch", f"workload={MARKUP[:11]}"]}
    assert answers(document)[0] == "Hunt with seed 0 (--only framework=torch 'workload=</template>')"


def test_a_hunt_does_not_count_a_cell_that_proved_nothing_as_a_pass(answers):
    document = documents.hunted()
    inconclusive = {**document["families"][1], "verdict": "inconclusive", "cells": 40}
    document.update(families=[], flaky=[], inconclusive=[inconclusive])
    assert answers(document)[1] == "No failure in 40 cells, but 40 proved nothing."


@pytest.mark.parametrize(("seconds", "said"), [(12, "0.2 minutes of the 1 planned."), (66, "1.1 minutes.")])
def test_a_hunt_that_stopped_early_says_so(show, seconds, said):
    assert f"in 60 runs and {said}" in show({**documents.hunted(), "seconds": seconds}).inner_text("main")
