import importlib.metadata
import shutil

import pytest

from repro.diffs.change import PROVEN_ON


@pytest.fixture
def proven_stack():
    if not shutil.which("patch"):
        pytest.skip("patch is not installed")
    if importlib.metadata.version("torch").partition("+")[0] != PROVEN_ON:
        pytest.skip(f"the diffs are written for torch {PROVEN_ON}")
