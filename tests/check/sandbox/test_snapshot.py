"""A snapshot gives a second launch the files as they were at one moment of the first, at both levels of the sandbox."""

import os
import time

import pytest

from repro.check.sandbox import scratch, snapshot
from repro.check.sandbox.access import Access
from repro.check.sandbox.launcher import SandboxedCommand

pytestmark = pytest.mark.launches

CHANGES = """
echo new > made; echo more >> grown; rm gone; mv renamed moved; ln -s made latest; mkdir empty
touch -d 2001-02-03 empty
rm -r rebuilt; mkdir rebuilt; echo new > rebuilt/new; rm -r to_file; echo file > to_file
rm to_folder; mkdir to_folder; echo within > to_folder/within
echo temporary > "$(mktemp -d)/saved"; ln -s "$(ls -t "${TMPDIR:-/tmp}"/tmp.*/saved | head -1)" temporary
"""
LATER = "echo later > made; echo later > later; rm grown; echo later > temporary"
LOOK = "find . -mindepth 1 | sort; cat made grown moved latest to_file to_folder/within temporary; date -r empty +%F"


def launch(folder, line, then=lambda sandbox: None):
    with open(folder.folder / "output", "ab+") as output:
        sandbox = SandboxedCommand(["bash", "-ec", line], folder, Access(), dict(os.environ), output)
        try:
            then(sandbox)
            while sandbox.poll() is None:
                time.sleep(0.01)
        finally:
            sandbox.close()
    assert sandbox.poll() == 0, (folder.folder / "output").read_text()
    return (folder.folder / "output").read_text()


def test_the_second_launch_sees_that_moment_and_the_real_files_stay(level, work, monkeypatch):
    monkeypatch.chdir(work)
    for name in ("grown", "gone", "renamed", "to_folder", "rebuilt/old", "to_file/old"):
        (work / name).parent.mkdir(exist_ok=True)
        (work / name).write_text(f"{name}\n")
    before = {path: path.is_file() and path.read_text() for path in work.rglob("*")}
    with scratch.create() as first, scratch.create() as second:
        ready, kept = first.folder / "ready", first.folder / "kept"

        def keep(sandbox):
            while not ready.exists() and sandbox.poll() is None:
                time.sleep(0.01)
            sandbox.keep_files()
            kept.touch()

        seen = launch(first, f"{CHANGES}{LOOK}; touch {ready}; until [ -e {kept} ]; do sleep 0.01; done; {LATER}", keep)
        snapshot.hand_over(first.folder, second.folder)
        assert launch(second, LOOK) == seen
    assert "./rebuilt/new\n./temporary\n" in seen
    assert seen.endswith("new\ngrown\nmore\nrenamed\nnew\nfile\nwithin\ntemporary\n2001-02-03\n")
    assert {path: path.is_file() and path.read_text() for path in work.rglob("*")} == before
