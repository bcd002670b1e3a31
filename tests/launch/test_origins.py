"""Telling a published release from a commit or a patch, on toy packages."""

import base64
import hashlib
import importlib
import os
import shutil
import subprocess
import sys

import pytest

from repro.core.outcome import Environment, Origin
from repro.launch.inside.origins import identify

FILES = {"toy/__init__.py": "__version__ = '1.0'\n", "toy/core.py": "SCALE = 1\n"}


@pytest.fixture
def site(tmp_path, monkeypatch):
    folder, record = tmp_path / "site", ""
    for name in ("toy", "toy-1.0.dist-info"):
        (folder / name).mkdir(parents=True)
    for name, text in FILES.items():
        (folder / name).write_text(text)
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=").decode()
        record += f"{name},sha256={digest},{len(text)}\n"
    (folder / "toy-1.0.dist-info/METADATA").write_text("Name: toy\nVersion: 1.0\n")
    (folder / "toy-1.0.dist-info/RECORD").write_text(record)
    monkeypatch.syspath_prepend(folder)
    yield folder
    sys.modules.pop("toy", None)


@pytest.fixture
def copy(site, tmp_path, monkeypatch):
    shutil.copytree(site / "toy", tmp_path / "copy/toy")
    monkeypatch.syspath_prepend(tmp_path / "copy")
    return tmp_path / "copy"


def seen():
    sys.modules.pop("toy", None)
    importlib.invalidate_caches()
    return identify("toy")


def git(folder, *arguments):
    command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", "-C", folder, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_a_release_has_no_origin_and_is_not_imported(site):
    assert (seen().version, seen().origin, "toy" in sys.modules) == ("1.0", None, False)


def test_an_edit_in_place_is_seen_even_with_the_old_size_and_date(site):
    digests = set()
    for scale in (2, 3):
        (site / "toy/core.py").write_text(f"SCALE = {scale}\n")
        os.utime(site / "toy/core.py", (0, 0))
        assert seen().origin.changed == ("toy/core.py",)
        digests.add(seen().origin.digest)
    assert len(digests) == 2


def test_a_copy_is_the_release_until_it_changes_and_then_has_its_own_version(copy):
    assert seen().origin is None
    (copy / "toy/__init__.py").write_text("__version__ = '2.0.dev0'\n")
    assert (seen().version, seen().origin.changed) == ("2.0.dev0", ("toy/__init__.py",))


def test_a_checkout_gives_its_commit_and_what_is_not_committed(copy):
    git(copy, "init")
    git(copy, "commit", "--allow-empty", "-m", "nothing")
    assert seen().origin is None  # the repository does not hold the package yet
    git(copy, "add", "toy/*.py")
    git(copy, "commit", "-m", "toy")
    commit = git(copy, "rev-parse", "HEAD")
    assert seen().origin == Origin("toy", commit)
    (copy / "toy/core.py").write_text("SCALE = 2\n")
    assert (seen().origin.commit, seen().origin.changed) == (commit, ("toy/core.py",))


def test_a_package_that_is_only_on_the_path_is_found(copy, site):
    shutil.rmtree(site)
    assert seen().version == "1.0"
    assert str(seen().origin).startswith("local files")


def test_one_version_with_two_patches_is_two_stacks():
    patched = Environment("2.0", origins=(Origin("torch", None, ("torch/a.py",), "abc"),))
    assert patched.differences(patched) == ""
    assert Environment("2.0").differences(patched) == (
        "torch 2.0 and 2.0 (differs from the release, patched abc: torch/a.py)"
    )
