"""The rules of the design that a change could break without any other test noticing."""

import subprocess
import sys
from pathlib import Path

import pytest

import repro
from repro import catalogue
from repro.cli import COMMANDS

PACKAGE = Path(repro.__file__).parent


@pytest.mark.parametrize("part", ["core", "launch", "record", "matrix", "report"])
def test_the_machinery_names_no_bug(part):
    files = list((PACKAGE / part).rglob("*.py"))
    assert files
    assert [(path.name, bug.id) for path in files for bug in catalogue.bugs() if bug.id in path.read_text()] == []


def imports_of(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, cwd=PACKAGE.parent
    )
    assert done.returncode == 0, done.stdout
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_imports_no_torch(command):
    imported = imports_of("-m", "repro", *command.split(), "--help")
    assert "argparse" in imported
    assert "torch" not in imported


def test_collecting_the_tests_imports_no_torch():
    imported = imports_of("-m", "pytest", "--collect-only", "--quiet", "--capture=no", "-p", "no:cacheprovider")
    assert "yaml" in imported
    assert "torch" not in imported
