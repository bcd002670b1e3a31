"""The project's tasks. ``python3 noxfile.py`` takes nox's arguments, and installs nox first if it has to."""

import functools
import os
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
# The version of everything that a session installs. `nox -s pins` writes both. The package itself admits a wide range.
PINS, NEWEST_PINS = ROOT / "constraints.txt", ROOT / "constraints-newest.txt"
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
        fill = [python, "-m", "pip", "install", "--quiet", "--retries=2", "--constraint", PINS, "nox"]
        if subprocess.run(make).returncode or subprocess.run(fill).returncode:
            print(WITHOUT_NOX, file=sys.stderr)
            sys.exit(3)
    os.execv(python, [python, "-m", "nox", "--noxfile", __file__, *sys.argv[1:]])

nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_existing_virtualenvs = True
nox.options.default_venv_backend = "virtualenv"

# The tested stack, from which `pins` starts. Python 3.10 gets the last transformers and accelerate that run on it.
STACK = (
    *("torch==2.13.0", "lightning==2.6.6"),
    *("transformers==5.27.1; python_version >= '3.11'", "accelerate==1.16.0; python_version >= '3.11'"),
)
# What `trainers` adds. DeepSpeed is held, as the scripts turn off its compiled operators through a private name.
TRAINERS = ("deepspeed==0.20.4", "trl", "peft", "datasets")
STACK_CUDA = 13  # the major version that this torch brings with it
SMOKE = str(ROOT / "tests" / "gpu" / "smoke.py")
LINTERS = ("ruff", "import-linter")
# Installed beforehand, as pip would fetch their newest releases for each build, whatever the constraints say.
BUILDERS = ("hatchling", "editables")
# An idle worker takes over tests: the slow ones lie together, and would otherwise all go to one worker.
PARALLEL = ("--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal")
# What depends most on torch's release: its private names, all of core and a sample of every other suite, the fixes, and
# a sample of check. Of those, test_other_torch.py starts check as a user does.
ON_THE_NEWEST = (
    *("tests/record", "tests/matrix/test_matrix.py", "tests/matrix/test_drift.py"),
    *("tests/fixes", "tests/reproductions/test_what_fixes_preserve.py"),
    *(f"tests/check/test_{name}.py" for name in ("other_torch", "reference", "sharded", "split_models")),
)
# What mypy reads. It does not read torch, Lightning or transformers.
TYPED = (
    *("beautifulsoup4", "cattrs", "filelock", "jinja2", "numpy", "packaging", "platformdirs", "pypi-simple"),
    *("pytest", "rich", "tomli", "types-PyYAML", "types-requests", "types-webencodings", "uv"),
)


def install(session: nox.Session, extra: str) -> None:
    """With --no-venv the machine's own torch stays, and only what is missing is added."""
    if session.venv_backend != "none":
        session.install("--constraint", PINS, *BUILDERS)
        session.install("--constraint", PINS, "--no-build-isolation", "--editable", f".[{extra}]")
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


def compile_the_source(session: nox.Session) -> None:
    """A job under check writes no bytecode, so each of hundreds of launches would compile our source again."""
    session.run("python", "-m", "compileall", "-q", "repro")


def pytest(session: nox.Session, *arguments: str, **environ: str) -> None:
    install(session, "test")
    compile_the_source(session)
    session.run("python", "-m", "pytest", *arguments, *session.posargs, env=environ)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, and check the direction of imports."""
    session.install("--constraint", PINS, *LINTERS)
    session.run("lint-imports", "--no-cache")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """Run mypy on the source."""
    session.install("--constraint", PINS, "mypy", *TYPED)
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, with every cell of core and a sample of the other suites."""
    pytest(session, "--quiet", *PARALLEL)


@nox.session
def trainers(session: nox.Session) -> None:
    """Run the tests of DeepSpeed and of TRL's trainers. With -- --sample, only those that CI runs.

    They have an environment of their own because accelerate imports DeepSpeed wherever it is installed. The other
    tests of accelerate and the Trainer would then take up to half as much processor time again.
    """
    arguments = [argument for argument in session.posargs if argument != "--sample"]
    chosen = "(deepspeed or trl) and not suites" if "--sample" in session.posargs else "deepspeed or trl"
    install(session, "test")
    # DeepSpeed comes as source. This packs its Python files with the pinned setuptools, and compiles no operator.
    plain = {"DS_BUILD_OPS": "0", "DS_ACCELERATOR": "cpu"}
    session.install("--constraint", PINS, "--no-build-isolation", *TRAINERS, env=plain)
    compile_the_source(session)
    options = ("--quiet", *PARALLEL, "--suites", "--require-trainers", "-m", chosen)
    session.run("python", "-m", "pytest", *options, *arguments)


@nox.session
def newest(session: nox.Session) -> None:
    """Run a sample of the tests on the newest torch. With -- --unpinned, on the newest release of everything."""
    arguments = [argument for argument in session.posargs if argument != "--unpinned"]
    pinned = ("--constraint", NEWEST_PINS, "--build-constraint", NEWEST_PINS)
    versions = ("--upgrade",) if "--unpinned" in session.posargs else pinned
    # With uv, because a machine's pip may be held below the newest torch.
    session.install("--constraint", NEWEST_PINS, "uv")
    session.run_install("uv", "pip", "install", *versions, "--compile-bytecode", "--editable", ".[test]")
    compile_the_source(session)
    session.run("python", "-c", "import torch; print('torch', torch.__version__)")
    session.run("python", "-m", "pytest", "--quiet", *PARALLEL, *ON_THE_NEWEST, *arguments)


@nox.session
def pins(session: nox.Session) -> None:
    """Move every pin to today's release, except for STACK in constraints.txt. With -- --keep, only add new pins."""
    session.install("--constraint", PINS, "uv")
    upgrade = () if "--keep" in session.posargs else ("--upgrade",)
    wanted = Path(session.create_tmp(), "wanted.txt")
    for file, held in ((PINS, (*STACK, *TRAINERS)), (NEWEST_PINS, ())):
        wanted.write_text("\n".join(["nox", "mypy", *LINTERS, *BUILDERS, *TYPED, *held]))
        sources = ("pyproject.toml", wanted, "--extra=test", "--universal", "--python-version=3.10")
        plain = ("--no-annotate", "--custom-compile-command=python3 noxfile.py -s pins")
        session.run("uv", "pip", "compile", *sources, *plain, *upgrade, "--quiet", "--output-file", file)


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
    """Search far beyond the grid, from a new seed each time, for a job that a fix does not cure or harms."""
    searches = (f"tests/fixes/test_{name}.py" for name in ("search", "no_harm", "join_does_no_harm"))
    pytest(session, *searches, "--hypothesis-show-statistics", DDP_REPRO_SEARCH="long")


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
