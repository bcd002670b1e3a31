import importlib.util

import pytest

from repro.cli import main
from repro.launch.preflight import preflight
from repro.matrix.prover import Prover

pytest_plugins = ["repro.plugin", "pytester"]

OPT_IN = {
    "pretrained": "downloads a pretrained model",
    "stacks": "builds other releases of torch or Lightning",
    "suites": "is left out of CI's sample",
    "soak": "repeats thousands of launches",
}

# The modules that a test with each marker needs. Only `nox -s trainers` installs them.
NEEDS = {"deepspeed": ("deepspeed",), "trl": ("trl", "peft", "datasets")}

# A test that asks for one of these gets the marker "launches".
LAUNCHING = {"_ddp_launcher", "check", "forked", "torchrun", "browser", "index"}


def pytest_addoption(parser):
    for marker, reason in OPT_IN.items():
        parser.addoption(f"--{marker}", action="store_true", help=f"also run each test that {reason}")
    parser.addoption(
        "--cold", action="store_true", help="start every check as a user does, with its own import of torch"
    )
    parser.addoption(
        "--require-trainers", action="store_true", help="fail a test that lacks DeepSpeed or TRL, and do not skip it"
    )


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if LAUNCHING.intersection(item.fixturenames):
            item.add_marker("launches")
        for marker, reason in OPT_IN.items():
            if item.get_closest_marker(marker) and not config.getoption(marker):
                item.add_marker(pytest.mark.skip(reason=f"{reason}; pass --{marker}"))


def pytest_runtest_setup(item):
    for marker, modules in NEEDS.items():
        if not item.get_closest_marker(marker):
            continue
        if missing := [module for module in modules if not importlib.util.find_spec(module)]:
            stop = pytest.fail if item.config.getoption("--require-trainers") else pytest.skip
            stop(f"needs {', '.join(missing)}. Run: nox -s trainers")


@pytest.fixture(scope="session")
def launcher(_ddp_launcher):
    """The launcher behind ``spawn``, so that the whole session shares one fork server."""
    return _ddp_launcher


@pytest.fixture(scope="session")
def prover(launcher, pytestconfig):
    preflight(launcher)
    return Prover(
        launcher, [pytestconfig.rootpath / "tests" / "workloads", pytestconfig.rootpath / "docs" / "examples"]
    )


@pytest.fixture(scope="session")
def has_torchscript(launcher):
    def ask():
        import torch

        return hasattr(torch.jit, "script")

    return launcher.run(ask, world_size=1, group=False).values()[0]


@pytest.fixture(autouse=True)
def _skip_without_torchscript(request):
    if request.node.get_closest_marker("torchscript") and not request.getfixturevalue("has_torchscript"):
        pytest.skip("needs TorchScript, which this torch no longer has")


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process. Returns its exit status, output and errors."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
