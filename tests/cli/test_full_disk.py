"""An output that cannot be written: the error names it, and neither the result nor an earlier file is lost."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from repro.cli import files
from repro.cli.saving import saved_as_it_goes

SAVED = Path(__file__).parents[1] / "data" / "results-format-1.json"
LOG = Path(__file__).parents[1] / "explain" / "logs" / "routed_experts.log"
FULL = "cannot write /dev/full: No space left on device."
# Buffered, as a user's output is.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}


@pytest.fixture(autouse=True)
def _spare_copies_go_to_the_tests_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    files._spare_file.cache_clear()


def spare_copies(errors):
    return [Path(name).read_text() for name in re.findall(r"The result is in (\S+) instead\. Free some space", errors)]


def run(*arguments, **streams):
    return subprocess.run([sys.executable, "-m", "repro", *map(str, arguments)], env=ENVIRONMENT, text=True, **streams)


@pytest.mark.parametrize(
    "arguments",
    [("explain", LOG, "--json"), ("bugs", "--json"), ("compare", SAVED, SAVED, "--json"), ("report", SAVED, "--html")],
    ids=lambda arguments: arguments[0],
)
def test_the_error_names_the_file_and_a_copy_of_the_result(arguments, cli, tmp_path):
    cli(*arguments, tmp_path / "with_room")
    status, _, errors = cli(*arguments, "/dev/full")
    assert (status, FULL in errors) == (3, True)
    assert spare_copies(errors) == [(tmp_path / "with_room").read_text()]


def test_the_error_says_when_no_copy_could_be_kept(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    status, output, errors = cli("explain", LOG, "--json", "/dev/full")
    assert (status, output.partition(":")[0]) == (3, "unused-parameters")
    assert f"{FULL} No copy could be kept" in errors


def test_an_earlier_file_on_the_full_disk_is_unchanged(tmp_path):
    if subprocess.run(["sh", "-c", "unshare -rm mount -t tmpfs small ."], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("cannot mount a small disk here")
    (tmp_path / "small").mkdir()
    script = """mount -t tmpfs -o size=16k small small
        "$0" -m repro bugs uneven-inputs --json small/bugs.json > /dev/null && cp small/bugs.json earlier.json
        "$0" -m repro bugs --json small/bugs.json
        echo $?; cmp small/bugs.json earlier.json && ls -A small"""
    command = ["unshare", "-rm", "sh", "-c", script, sys.executable]
    done = subprocess.run(command, cwd=tmp_path, env={**ENVIRONMENT, "TMPDIR": "."}, capture_output=True, text=True)
    assert done.stdout.split() == ["3", "bugs.json"]
    assert "cannot write small/bugs.json: No space left on device. The earlier file is unchanged." in done.stderr


@pytest.mark.parametrize(
    "arguments",
    [("export",), ("bugs", "static-graph-accumulation", "--patch"), ("explain", LOG), ("report", SAVED)],
    ids=lambda arguments: arguments[0],
)
def test_the_error_names_the_file_behind_standard_output(arguments):
    with open("/dev/full", "w") as full:
        done = run(*arguments, stdout=full, stderr=subprocess.PIPE)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 3
    assert line.startswith("ddp-repro: cannot write standard output (/dev/full): No space left on device.")


def test_the_status_is_no_verdict_when_the_error_cannot_be_written_either():
    with open("/dev/full", "w") as full:
        assert run("explain", LOG, stdout=full, stderr=full).returncode == 3


@pytest.mark.launches
def test_a_matrix_names_each_output_that_failed_and_keeps_its_results(cli, tmp_path):
    (tmp_path / "m.yaml").write_text("suites: {one: {framework: torch}}")
    (tmp_path / "page.html").symlink_to("/dev/full")
    outputs = "--json", "/dev/full", "--html", tmp_path / "page.html"
    status, output, errors = cli("matrix", "--matrix", tmp_path / "m.yaml", "--backend", "gloo", *outputs)
    results, page = spare_copies(errors)
    assert (status, "1 match" in output) == (3, True)
    assert [result["verdict"] for result in json.loads(results)["results"]] == ["match"]
    assert page.startswith("<!doctype html>")


def test_a_disk_that_fills_during_a_run_is_reported_at_once_and_only_once(tmp_path, capsys):
    path, text, tried = tmp_path / "results.json", "", threading.Semaphore(0)

    def save():
        try:
            files.write_text(path, text)
        finally:
            tried.release()

    with saved_as_it_goes(save) as changed:
        tried.acquire()
        path.unlink()
        path.symlink_to("/dev/full")
        for count in (1, 2):
            text = f"{count} cells"
            changed()
            assert tried.acquire(timeout=60)
    errors = capsys.readouterr().err
    assert f"the run goes on, but cannot write {path}: No space left on device." in errors
    assert spare_copies(errors) == ["2 cells"]


@pytest.mark.launches
def test_a_log_of_progress_on_a_full_disk_does_not_end_the_run(tmp_path):
    (tmp_path / "m.yaml").write_text("suites: {one: {framework: torch}}")
    with open("/dev/full", "w") as full:
        done = run("matrix", "--matrix", tmp_path / "m.yaml", "--backend", "gloo", stdout=subprocess.PIPE, stderr=full)
    assert (done.returncode, "1 match" in done.stdout) == (0, True)


def test_a_disk_that_is_full_from_the_start_does_not_keep_the_run_from_starting(capsys):
    with saved_as_it_goes(lambda: files.write_text(Path("/dev/full"), "no cells")):
        assert f"the run goes on, but {FULL}" in capsys.readouterr().err


JOIN_AND_TRAIN = """import torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters())
for _ in range(20):
    model(torch.rand(2)).sum().backward()
    optimizer.step()
"""
FORK = Path(__file__).parents[1] / "check" / "scripts" / "fork.py"


@pytest.mark.launches
@pytest.mark.parametrize(
    ("room", "arguments", "status"),
    [
        ("24k", ("matrix", "--matrix", "m.yaml", "--backend", "gloo", "--expect", "match"), 125),
        ("64k", ("check", "--", sys.executable, FORK, "train.py"), 3),
    ],
    ids=["matrix", "check"],
)
def test_working_files_that_do_not_fit_give_no_verdict(room, arguments, status, tmp_path):
    if subprocess.run(["sh", "-c", "unshare -rm mount -t tmpfs small ."], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("cannot mount a small disk here")
    (tmp_path / "small").mkdir()
    (tmp_path / "m.yaml").write_text("suites: {one: {framework: torch}}")
    (tmp_path / "train.py").write_text(JOIN_AND_TRAIN)
    script = f'mount -t tmpfs -o size={room} small small && TMPDIR="$PWD/small" exec "$0" -m repro "$@"'
    command = ["unshare", "-rm", "sh", "-c", script, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "")
    assert f"working files do not fit in {tmp_path / 'small'} (No space left on device)" in done.stderr
