import importlib.metadata
import shutil

import pytest

from repro.diffs.change import PROVEN_ON


@pytest.fixture
def proven_stack():
    if not shutil.which("patch"):
        pytest.skip("patch is not installed")
    for package, release in PROVEN_ON.items():
        installed = [found.version.partition("+")[0] for found in importlib.metadata.distributions(name=package)]
        if release not in installed:
            pytest.skip(f"the diffs are written for {package} {release}")
