"""No command overwrites its input, or a file that is not an earlier result of the same kind."""

import argparse
import errno
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from repro.cli import COMMANDS, files
from repro.report.html import page

ROOT = Path(__file__).resolve().parents[2]
SAVED = ROOT / "tests" / "data" / "results-format-1.json"
LOG = "RuntimeError: Expected to mark a variable ready only once.\n"
RAN = 42
# The least that each command's parser accepts.
REQUIRED = {
    "run": ["some-bug"],
    "bisect": ["torch", "--good", "1", "--bad", "2"],
    "compare": [SAVED, SAVED],
    "merge": [SAVED],
    "report": [SAVED],
}
# The arguments that name a file or folder and only read it, or continue it.
INPUTS = {"log", "matrix", "resume", "repo", "old", "new", "files", "results"}
# How the pages of release 45b2b12 begin. Users keep such files, so this must never change.
RELEASED_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>ddp-repro: {}</title>
"""


def arguments_of(name):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"repro.cli.{name.replace('-', '_')}").configure(parser)
    return [action for action in parser._actions if action.nargs != 0]


def may_name_a_file(action):
    words = f"{action.dest} {action.metavar}".lower().replace("_", " ")
    return (
        action.type in (Path, files.output_file)
        or isinstance(action.type, argparse.FileType)
        or re.search(r"\b(file|path|dir|folder|out|output|json|html|log)\b", words)
        or re.match(r"(also )?(write|save)", action.help or "")
    )


OUTPUTS = [
    (name, (action.option_strings or [action.dest])[-1])
    for name in COMMANDS
    for action in arguments_of(name)
    if may_name_a_file(action) and action.dest not in INPUTS
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.fixture
def refusal(cli, monkeypatch):
    """The error for a command line, or ``None`` if its command would start. No command does start."""

    def attempt(name, *arguments):
        before = contents()
        monkeypatch.setattr(f"repro.cli.{name.replace('-', '_')}.run", lambda options: RAN)
        status, output, errors = cli(name, *arguments)
        assert (status, output, contents()) == (2 if errors else RAN, "", before)
        return errors.removeprefix("ddp-repro: ").strip() or None

    return attempt


def test_the_walk_over_the_parsers_finds_the_outputs():
    assert {("explain", "--json"), ("check", "--html"), ("report", "--html")} <= set(OUTPUTS)


@pytest.mark.parametrize(("name", "flag"), OUTPUTS)
def test_every_output_flag_spares_a_log(refusal, name, flag):
    """If this fails for a new argument, give it the type ``output_file``, or list it in INPUTS."""
    Path("job.log").write_text(LOG)
    assert refusal(name, *REQUIRED.get(name, []), flag, "job.log") == (
        f"{flag} job.log would overwrite a file that is not a result of ddp-repro. "
        f"Give {flag} another file, or delete this one first."
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_every_input_is_parsed_to_a_path_so_that_it_is_spared(name):
    inputs = [action for action in arguments_of(name) if action.dest in INPUTS]
    assert [(action.type or str)("file") for action in inputs] == [Path("file")] * len(inputs)


FOREIGN = {
    "a checkpoint": b"PK\x03\x04\x80\xff\x00",
    "a script": b"import torch\n",
    "blank lines": b"\n\n",
    "a config with a kind": b'{"kind": "check", "lr": 0.1}',
    "a config with a format": b'{"format": 1, "lr": 0.1}',
    "a config with both": b'{"format": "yaml", "kind": "check"}',
    "a result inside a config": b'{"last": {"format": 1, "kind": "check"}}',
    "a log that opens with a result": b'{"format": 1, "kind": "check"}\nstep 1: loss 0.3\n',
    "a page": b"<!doctype html>\n<title>My runs</title>",
    "a page about us": re.sub("<meta http-equiv.*\n", "", RELEASED_PAGE).format("check").encode(),
}


@pytest.mark.parametrize("flag", ["--json", "--html"])
@pytest.mark.parametrize("content", FOREIGN.values(), ids=FOREIGN)
def test_a_file_that_is_not_ours_is_refused(refusal, content, flag):
    Path("theirs").write_bytes(content)
    assert "not a result of ddp-repro" in refusal("check", flag, "theirs", "--", "true")


def test_a_large_checkpoint_is_refused_without_reading_it(cli):
    with open("model.pt", "wb") as file:
        file.truncate(200_000_000)
    tracemalloc.start()
    try:
        status = cli("bugs", "--json", "model.pt")[0]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (status, os.path.getsize("model.pt")) == (2, 200_000_000)
    assert peak < 20_000_000


@pytest.mark.parametrize("spelling", ["1.json", "sub/../1.json", "{here}/1.json", "symlink", "hardlink"])
def test_an_input_is_refused_by_any_spelling(refusal, tmp_path, spelling):
    shutil.copy(SAVED, "1.json")
    os.mkdir("sub")
    os.symlink("1.json", "symlink")
    os.link("1.json", "hardlink")
    output = spelling.format(here=tmp_path)
    assert refusal("merge", SAVED, "1.json", "--json", output) == (
        f"--json {output} would overwrite the input 1.json, which this command reads. Give --json another file."
    )


def test_explain_spares_a_log_that_is_still_empty(refusal):
    Path("job.log").touch()
    assert "the input job.log" in refusal("explain", "job.log", "--json", "job.log")


def run_apart(*arguments, **streams):
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, **streams)


@pytest.mark.parametrize("output", ["job.log", "/dev/stdin"])
def test_the_file_on_standard_input_is_refused(output):
    Path("job.log").write_text(LOG)
    with open("job.log") as log:
        done = run_apart("-m", "repro", "explain", "--json", output, stdin=log)
    assert (done.returncode, Path("job.log").read_text()) == (2, LOG)
    assert "the file that standard input comes from" in done.stderr


@pytest.mark.parametrize(
    "words",
    [
        ["train.py", "--metrics", "my run.json"],
        ["train.py", "--metrics=./my run.json"],
        ["train.py", "-c", "it's", "metrics=my run.json"],
        ["-c", "python train.py >'my run.json'; echo done"],
    ],
)
def test_a_file_that_the_launch_command_names_is_refused_before_it_exists(refusal, words):
    assert "my run.json, which the launch command names" in refusal(
        "check", "--json", "my run.json", "--", "sh", *words
    )
    assert refusal("check", "--json", "run.json", "--", "sh", *words, "x" * 5000, "") is None


@pytest.mark.parametrize("html", ["out", "link"])
def test_two_outputs_may_not_be_one_file(refusal, html):
    os.symlink("out", "link")
    assert refusal("matrix", "--json", "out", "--html", html) == (
        f"--html {html} is the same file as --json out, so one would overwrite the other. Give --html another file."
    )


def test_the_file_to_resume_may_be_the_json_but_not_the_page(refusal):
    shutil.copy(SAVED, "r.json")
    assert refusal("matrix", "--resume", "r.json") is None
    assert refusal("matrix", "--resume", "r.json", "--json", "./r.json") is None
    assert "would overwrite --resume r.json" in refusal("matrix", "--resume", "r.json", "--html", "r.json")


@pytest.mark.parametrize("name", [name for name, flag in OUTPUTS if flag == "--json"])
def test_a_command_replaces_its_own_json_and_no_other(refusal, name):
    kind = "matrix" if name == "merge" else name
    files.write_json(Path("own.json"), {"kind": kind, "long": "x" * 2_000_000})
    files.write_json(Path("other.json"), {"kind": "smoke"})
    assert refusal(name, *REQUIRED.get(name, []), "--json", "own.json") is None
    assert f"overwrite a JSON result of kind 'smoke' with a JSON result of kind '{kind}'" in refusal(
        name, *REQUIRED.get(name, []), "--json", "other.json"
    )


@pytest.mark.parametrize(("name", "title"), [("matrix", "suite core"), ("hunt", "hunt"), ("check", "check")])
def test_a_released_page_is_replaced_only_by_a_page_of_its_kind(refusal, name, title):
    Path("page").write_text(RELEASED_PAGE.format(title))
    assert [other for other in ("matrix", "hunt", "check") if not refusal(other, "--html", "page")] == [name]
    assert f"an HTML page of kind '{name}' with a JSON result" in refusal(name, "--json", "page")
    assert (refusal("report", SAVED, "--html", "page") is None) == (name == "matrix")


def test_saved_results_are_replaced_by_a_matrix_but_not_by_its_page(refusal):
    shutil.copy(SAVED, "r.json")
    assert refusal("matrix", "--json", "r.json") is None
    assert "a JSON result of kind 'matrix' with an HTML page" in refusal("matrix", "--html", "r.json")


def test_the_page_of_a_check_is_recognised(refusal):
    Path("page").write_text(page({"kind": "check", "verdict": "match", "findings": [], "verified": []}))
    assert refusal("check", "--html", "page") is None


@pytest.mark.parametrize("words", [["explain", "job.log", "--json"], ["bugs", "--json"], ["report", SAVED, "--html"]])
def test_a_command_writes_over_an_empty_file_and_then_over_its_own_result(cli, words):
    Path("job.log").write_text(LOG)
    Path("out").touch()
    assert [cli(*words, "out")[0] for _ in range(2)] == [0, 0]
    assert (sorted(contents()), os.path.getsize("out") > 0) == (["job.log", "out"], True)


@pytest.mark.parametrize("stream", ["/dev/null", "/dev/stdout", "pipe"])
def test_a_stream_may_take_both_outputs(refusal, stream):
    os.mkfifo("pipe")
    assert refusal("check", "--json", stream, "--html", stream, "--", "sh", "-c", "true >/dev/null") is None


def test_a_log_that_standard_output_is_added_to_keeps_its_lines():
    Path("job.log").write_text(LOG)
    with open("job.log", "a") as log:
        done = run_apart("-m", "repro", "explain", "-", "--json", "/dev/stdout", input=LOG, stdout=log)
    assert done.returncode == 0
    assert Path("job.log").read_text().startswith(LOG + '{\n "format": 1,\n "kind": "explain"')


def test_another_node_s_half_written_result_is_no_obstacle(refusal):
    Path("check.json").write_text('{\n "format": 1,\n "kind": "check",\n "comm')
    assert refusal("check", "--json", "check.json") is None


@pytest.mark.parametrize(("number", "status"), [(errno.ESTALE, RAN), (errno.EACCES, 2)])
def test_an_unreadable_file_is_refused_unless_another_node_has_just_replaced_it(cli, monkeypatch, number, status):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    Path("check.json").write_text(LOG)
    monkeypatch.setattr("repro.cli.check.run", lambda options: RAN)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", fail)
        assert cli("check", "--json", "check.json")[0] == status


def test_two_nodes_with_one_process_id_write_one_file_at_once(monkeypatch):
    replace = Path.replace

    def let_the_other_node_go_first(draft, target):
        monkeypatch.setattr(Path, "replace", replace)
        files.write_json(target, {"kind": "check", "node": 1})
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", let_the_other_node_go_first)
    files.write_json(Path("check.json"), {"kind": "check", "node": 0})
    assert {name: json.loads(text)["node"] for name, text in contents().items()} == {"check.json": 0}


def test_the_smoke_test_spares_a_file_that_is_not_its_own():
    Path("gpu-smoke.json").write_text(LOG)
    done = run_apart(ROOT / "tests" / "gpu" / "smoke.py", "--backend", "gloo")
    assert (done.returncode, Path("gpu-smoke.json").read_text()) == (2, LOG)
    assert "--json gpu-smoke.json would overwrite a file that is not a result" in done.stderr
