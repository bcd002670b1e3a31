"""The project's tasks. ``python3 noxfile.py`` takes nox's arguments, and installs nox first if it has to."""

import glob
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent

try:
    import nox
except ImportError:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"ddp-repro needs Python 3.10 or later, and this is {sys.version.split()[0]}.")
    python = str(ROOT / ".nox" / "nox" / "bin" / "python")
    if not os.path.exists(python.replace("bin/python", "bin/nox")):
        subprocess.run([sys.executable, "-m", "venv", "--clear", ROOT / ".nox" / "nox"], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "nox"], check=True)
    os.execv(python, [python, "-m", "nox", "--noxfile", __file__, *sys.argv[1:]])

nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_existing_virtualenvs = True

# The tested stack. The package itself admits a wide range.
STACK = ("torch==2.13.0", "lightning==2.6.6", "transformers==5.27.1", "accelerate==1.16.0")
TOOLS = {"ruff": "ruff==0.17.8", "mypy": "mypy==2.5.0"}
# What mypy reads. It does not read torch, Lightning or transformers.
TYPED = ("filelock", "jinja2", "numpy", "packaging", "platformdirs", "pytest", "rich", "types-PyYAML", "uv")


def install(session: nox.Session, extra: str) -> None:
    if session.venv_backend != "none":
        session.install(*STACK, "--editable", f".[{extra}]")
        return
    # With --no-venv the machine's own torch stays, and only what is missing is added.
    needed = "import lightning, repro.cli.matrix" + (", hypothesis, xdist" if extra == "test" else "")
    if subprocess.run(["python", "-c", needed], capture_output=True).returncode:
        session.run("python", "-m", "pip", "install", "--editable", f".[{extra}]")


def ddp_repro(session: nox.Session, *arguments: str) -> None:
    install(session, "frameworks")
    with session.chdir(session.invoked_from):  # paths in the arguments are the user's
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        uninstalled = {"PYTHONPATH": path} if session.venv_backend == "none" else {}
        command = ("python", "-m", "repro") if uninstalled else ("ddp-repro",)
        session.run(*command, *arguments, *session.posargs, env=uninstalled)


def pytest(session: nox.Session, *arguments: str, **environ: str) -> None:
    install(session, "test")
    session.run("python", "-m", "pytest", *arguments, *session.posargs, env=environ)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code."""
    session.install(TOOLS["ruff"])
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """Run mypy on the source."""
    session.install(TOOLS["mypy"], *TYPED)
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, with every cell of every suite."""
    pytest(session, "--quiet", "--numprocesses=auto", "--maxprocesses=8")


@nox.session
def cpu_matrix(session: nox.Session) -> None:
    """Run the matrix with gloo on CPU."""
    ddp_repro(session, "matrix", "--backend", "gloo")


@nox.session
def gpu_matrix(session: nox.Session) -> None:
    """Run the matrix with NCCL. It fails without a GPU."""
    # Before gigabytes are installed. /dev/dxg is the GPU under WSL.
    present = glob.glob("/dev/nvidia[0-9]*") or os.path.exists("/dev/dxg")
    if not present or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        session.error("gpu_matrix needs an NVIDIA GPU, and none is visible. On CPU, run: nox -s cpu_matrix")
    ddp_repro(session, "matrix", "--backend", "nccl")


@nox.session
def original_stacks(session: nox.Session) -> None:
    """Reproduce and fix each bug on the stack that it was reported on."""
    pytest(session, "--stacks", "-m", "stacks", "tests/reproductions")


@nox.session
def search(session: nox.Session) -> None:
    """Let Hypothesis search far beyond the grid, from a new seed each time."""
    pytest(session, "tests/test_search.py", "--hypothesis-show-statistics", DDP_REPRO_SEARCH="long")


@nox.session
def soak(session: nox.Session) -> None:
    """Repeat each launcher fault 100 times, and run 3,000 cells."""
    pytest(session, "--soak", "-m", "soak", "-rP")


@nox.session
def bisect(session: nox.Session) -> None:
    """Run ddp-repro bisect with the arguments after --."""
    ddp_repro(session, "bisect")


if __name__ == "__main__":
    nox.main()
