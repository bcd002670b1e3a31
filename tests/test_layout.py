"""The rules of the design that a change could break without any other test noticing."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import repro
from repro import catalogue
from repro.cli import COMMANDS

PACKAGE = Path(repro.__file__).parent
# A module imports only from its own layer and those below.
LAYERS = [
    {"errors", "cell", "outcome", "trace", "text"},
    {"launch", "parity", "catalogue", "fixes", "axes", "yaml_file"},
    {"training", "matrix", "reproductions"},
    {"proof", "reproduce", "versions", "check", "explain"},
    {"report"},
    {"cli", "plugin", "__main__", "__init__", "_entry"},
]
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def layer(name):
    return next(index for index, names in enumerate(LAYERS) if name in names)


def test_imports_go_one_way():
    upward = []
    for path, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level == len(path.parts):
                for name in [node.module] if node.module else [alias.name for alias in node.names]:
                    if layer(name.split(".")[0]) > layer(path.parts[0].removesuffix(".py")):
                        upward.append(f"{path} imports {name}")
    assert upward == []


@pytest.mark.parametrize("part", ["launch", "training/drivers", "proof", "report", "parity.py", "matrix.py"])
def test_the_machinery_names_no_bug(part):
    files = [path for path in SOURCES if path.is_relative_to(part)]
    assert files
    assert [(p, bug.id) for p in files for bug in catalogue.bugs() if bug.id in (PACKAGE / p).read_text()] == []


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
