"""The project's tasks. ``python3 noxfile.py`` takes nox's arguments, and installs nox first if it has to."""

import functools
import os
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
WITHOUT_NOX = """nox is missing, and cannot be installed here. These use this machine's torch, and need no network:
  python3 -m repro matrix --backend nccl    # gpu_matrix
  python3 tests/gpu/smoke.py                # gpu_smoke"""

try:
    import nox
except ImportError:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"ddp-repro needs Python 3.10 or later, and this is {sys.version.split()[0]}.")
    python = str(ROOT / ".nox" / "nox" / "bin" / "python")
    if not os.path.exists(python.replace("bin/python", "bin/nox")):
        make = [sys.executable, "-m", "venv", "--clear", ROOT / ".nox" / "nox"]
        fill = [python, "-m", "pip", "install", "--quiet", "--retries=2", "nox"]
        if subprocess.run(make).returncode or subprocess.run(fill).returncode:
            print(WITHOUT_NOX, file=sys.stderr)
            sys.exit(3)
    os.execv(python, [python, "-m", "nox", "--noxfile", __file__, *sys.argv[1:]])

nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_existing_virtualenvs = True

# The tested stack. The package itself admits a wide range.
STACK = ("torch==2.13.0", "lightning==2.6.6", "transformers==5.27.1", "accelerate==1.16.0")
STACK_CUDA = 13  # the major version that this torch brings with it
SMOKE = str(ROOT / "tests" / "gpu" / "smoke.py")
TOOLS = {"ruff": "ruff==0.17.8", "imports": "import-linter==2.18", "mypy": "mypy==2.5.0"}
# An idle worker takes over tests: the slow ones lie together, and would otherwise all go to one worker.
PARALLEL = ("--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal")
# What mypy reads. It does not read torch, Lightning or transformers.
TYPED = (
    *("beautifulsoup4", "cattrs", "filelock", "jinja2", "numpy", "packaging", "platformdirs", "pypi-simple"),
    *("pytest", "rich", "types-PyYAML", "types-requests", "types-webencodings", "uv"),
)


def install(session: nox.Session, extra: str) -> None:
    """With --no-venv the machine's own torch stays, and only what is missing is added."""
    if session.venv_backend != "none":
        session.install(*STACK, "--editable", f".[{extra}]")
        return
    needed = "import lightning, repro.cli.matrix" + (", hypothesis, xdist" if extra == "test" else "")
    if subprocess.run(["python", "-c", needed], capture_output=True).returncode:
        # With no network this fails, and the command itself then says which wheels to carry in.
        session.run("python", "-m", "pip", "install", "--retries=2", "--editable", f".[{extra}]", success_codes=[0, 1])


def run_for_the_user(session: nox.Session, *command: str, **environ: str) -> None:
    """From the user's folder, since paths in the arguments are theirs."""
    if session.venv_backend == "none":  # the package may not be installed
        environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        command = ("python", "-m", "repro", *command[1:]) if command[0] == "ddp-repro" else command
    with session.chdir(session.invoked_from):
        session.run(*command, env=environ)


def ddp_repro(session: nox.Session, *arguments: str) -> None:
    install(session, "frameworks")
    run_for_the_user(session, "ddp-repro", *arguments, *session.posargs)


def require_a_gpu(session: nox.Session) -> None:
    """Before gigabytes are installed. The machine's own torch may be built for any CUDA."""
    find_problem = runpy.run_path(str(ROOT / "repro" / "launch" / "cuda_driver.py"))["problem"]
    if problem := find_problem(0 if session.venv_backend == "none" else STACK_CUDA):
        session.error(f"{session.name} needs an NVIDIA GPU, and {problem}. On CPU, run: nox -s cpu_matrix")


def pytest(session: nox.Session, *arguments: str, **environ: str) -> None:
    install(session, "test")
    session.run("python", "-m", "pytest", *arguments, *session.posargs, env=environ)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, and check the direction of imports."""
    session.install(TOOLS["ruff"], TOOLS["imports"])
    session.run("lint-imports", "--no-cache")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """Run mypy on the source."""
    session.install(TOOLS["mypy"], *TYPED)
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, with every cell of core and a sample of the other suites."""
    pytest(session, "--quiet", *PARALLEL)


@nox.session
def quick(session: nox.Session) -> None:
    """Run the tests that start no torch, browser or environment."""
    pytest(session, "--quiet", *PARALLEL, "-m", "not launches")


@nox.session
def suites(session: nox.Session) -> None:
    """Run the tests that are too long for CI, every cell of every suite among them."""
    pytest(session, "--quiet", *PARALLEL, "--suites", "-m", "suites")


@nox.session
def hunt(session: nox.Session) -> None:
    """Run ddp-repro hunt with the arguments after --."""
    ddp_repro(session, "hunt")


@nox.session
def cpu_matrix(session: nox.Session) -> None:
    """Run the matrix with gloo on CPU."""
    ddp_repro(session, "matrix", "--backend", "gloo")


@nox.session
def gpu_matrix(session: nox.Session) -> None:
    """Run the matrix with NCCL. It fails without a GPU."""
    require_a_gpu(session)
    ddp_repro(session, "matrix", "--backend", "nccl")


@nox.session
def gpu_smoke(session: nox.Session) -> None:
    """Run the most telling few minutes on a GPU, cheapest first, and write gpu-smoke.json as it goes."""
    if not any(argument.endswith("gloo") for argument in session.posargs):
        require_a_gpu(session)
    install(session, "frameworks")
    run_for_the_user(session, "python", SMOKE, *session.posargs)


@nox.session
def gpu_rehearsal(session: nox.Session) -> None:
    """Run on a CPU what a GPU does differently: backward on a worker thread, and fp16 in accelerate."""
    install(session, "test")
    rehearse = functools.partial(run_for_the_user, session, DDP_REPRO_REHEARSAL="1")
    matrix = ("ddp-repro", "matrix", "--backend", "gloo")
    rehearse(*matrix, "--only", "accumulate_grad_batches=2", "precision=32,16")
    rehearse(*matrix, "--suite", "frameworks", "--only", "framework=accelerate,hf_trainer", "precision=16")
    rehearse("python", SMOKE, "--backend", "gloo", "--json", str(Path(session.create_tmp(), "smoke.json").resolve()))
    fixes = ("tests/fixes/test_fixes.py", "tests/reproductions/test_what_fixes_preserve.py", "-k", "not ddp_spawn")
    session.run("python", "-m", "pytest", "--quiet", "--ddp-backend=gloo", *fixes, env={"DDP_REPRO_REHEARSAL": "1"})


@nox.session
def original_stacks(session: nox.Session) -> None:
    """Reproduce and fix each bug on the stack that it was reported on."""
    pytest(session, "--stacks", "-m", "stacks", "tests/reproductions")


@nox.session
def search(session: nox.Session) -> None:
    """Let Hypothesis search far beyond the grid, from a new seed each time."""
    pytest(session, "tests/fixes/test_search.py", "--hypothesis-show-statistics", DDP_REPRO_SEARCH="long")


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
