"""A node with its own torch, no network, and not all that ddp-repro needs."""

import subprocess
import sys
import types
from pathlib import Path

import pytest
import tomli

from repro.cli import COMMANDS, libraries
from repro.core.dependencies import declared
from repro.launch import cuda_driver

ROOT = Path(__file__).resolve().parents[2]
SMOKE = ROOT / "tests" / "gpu" / "smoke.py"
# A module that is None in sys.modules cannot be found or imported.
WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
runpy.run_module("repro", run_name="__main__")
"""


def run_without(modules, *arguments):
    command = [sys.executable, "-c", WITHOUT, " ".join(modules), *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


EVERY_MODULE = set(map(libraries.module_of, libraries.ENVIRONMENTS))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_starts_with_only_the_libraries_that_it_names(name):
    named = map(libraries.module_of, COMMANDS[name].needs or libraries.USUAL)
    done = run_without(EVERY_MODULE.difference(named), name, "--help")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("name", ["bugs", "export", "fix"])
def test_the_catalogue_and_the_fixes_need_only_packaging(name):
    done = run_without(EVERY_MODULE - {"packaging"}, name, "--help")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("package", sorted({*COMMANDS["matrix"].needs, *COMMANDS["check"].needs}))
def test_the_smoke_test_names_what_any_of_its_steps_would_lack_before_it_starts(package, tmp_path):
    code = f"import runpy, sys; sys.modules[{libraries.module_of(package)!r}] = None; runpy.run_path({str(SMOKE)!r})"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 3
    assert done.stderr.endswith(f"--find-links wheels {package}\n")


def test_the_dependencies_are_read_as_a_toml_parser_reads_them():
    listed = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [name + admitted for name, admitted in declared().items()] == listed


@pytest.mark.parametrize(
    ("modules", "arguments", "names"),
    [
        (["yaml", "rich", "uv", "lightning"], ["matrix"], "pyyaml rich lightning"),
        (["torch", "lightning", "pytorch_lightning"], ["matrix"], "torch lightning"),
        (["platformdirs", "uv"], ["matrix", "--with", "torch==2.0.1"], "platformdirs 'uv>=0.10,<0.14'"),
        (["cattrs", "webencodings"], ["compare", "a.json", "b.json"], "cattrs webencodings"),
        (["platformdirs"], ["run", "checkpoint-ready-twice", "--original"], "platformdirs"),
    ],
)
def test_all_that_is_missing_is_named_at_once_with_how_to_carry_it_in(modules, arguments, names):
    done = run_without(modules, *arguments)
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (3, "", False)
    assert done.stderr.endswith(f"pip install --no-index --find-links wheels {names}\n")


def driver(status, version):
    def write(pointer, value):
        pointer.contents.value = value

    return types.SimpleNamespace(
        cuInit=lambda flags: status,
        cuGetErrorString=lambda status, reason: write(reason, b"no CUDA-capable device is detected"),
        cuDriverGetVersion=lambda found: write(found, version),
    )


@pytest.mark.parametrize(
    ("status", "version", "problem"),
    [(0, 13000, ""), (0, 12040, "runs CUDA 12.4, and the pinned torch needs 13.0"), (100, 0, "no CUDA-capable device")],
)
def test_the_driver_is_asked_before_torch_is_installed(monkeypatch, status, version, problem):
    monkeypatch.setattr("ctypes.CDLL", lambda name: driver(status, version))
    found = cuda_driver.problem(13)
    assert (problem in found, bool(found)) == (True, bool(problem))
