"""A node with its own torch, no network, and not all that ddp-repro needs."""

import subprocess
import sys
import types
from pathlib import Path

import pytest

from repro.cli import COMMANDS
from repro.launch import cuda_driver

ROOT = Path(__file__).resolve().parents[2]
# A module that is None in sys.modules cannot be found or imported.
WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
runpy.run_module("repro", run_name="__main__")
"""


def run_without(modules, *arguments):
    command = [sys.executable, "-c", WITHOUT, " ".join(modules), *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_starts_with_only_the_libraries_that_it_names(name):
    every_library = set().union(*(command.needs for command in COMMANDS.values()))
    done = run_without(every_library - set(COMMANDS[name].needs), name, "--help")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("modules", "arguments", "names"),
    [
        (["yaml", "rich", "uv", "lightning"], ["matrix"], "rich pyyaml lightning"),
        (["torch", "lightning", "pytorch_lightning"], ["matrix"], "torch lightning"),
        (["platformdirs", "uv"], ["matrix", "--with", "torch==2.0.1"], "platformdirs uv"),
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
