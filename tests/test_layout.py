"""The rules of the design that a change could break without any other test noticing."""

import ast
import re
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


def test_the_tests_have_a_folder_for_each_part_of_the_source():
    parts = [path.parent.name for path in PACKAGE.glob("*/__init__.py")]
    assert "record" in parts
    parts += ["check/probes", "check/sandbox", "check/resume"]  # the rules of check's other parts are in check/rules
    assert [part for part in parts if not any((Path(__file__).parent / part).glob("test_*.py"))] == []


# Each had an ordinary word of the field in its place, such as rendezvous for meeting.
METAPHORS = {
    *("warden", "shield", "steering", "standoff", "collapse", "downfall", "casualty", "census", "lineup", "overtime"),
    *("handover", "meeting", "pulse", "seat", "parting", "coarse", "quarry", "workshop", "bench", "survey"),
    *("utils", "helpers", "manager"),
}


def test_no_module_class_or_function_is_named_by_a_metaphor():
    found = []
    for path in PACKAGE.rglob("*.py"):
        definitions = (ast.ClassDef, ast.FunctionDef)
        names = [node.name for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, definitions)]
        for name in (path.stem, *names):
            if METAPHORS.intersection(map(str.lower, re.findall(r"[A-Z]?[a-z]+", name))):
                found.append(f"{path.name}: {name}")
    assert found == []
