"""Other people's trainers, on tiny models. Each runs only where its libraries are installed, which CI's are not."""

import importlib.util

import pytest

NEEDS = {
    "trl": ("trl", "peft", "datasets"),
    "sentence_transformers": ("sentence_transformers", "datasets"),
    "timm": ("timm", "torchvision"),
}


@pytest.mark.parametrize("library", NEEDS)
def test_a_sound_run_of_a_real_trainer_matches(library, check, forked, scripts):
    missing = [name for name in NEEDS[library] if not importlib.util.find_spec(name)]
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")
    result = check(*forked, scripts / "libraries.py", library, options=["--steps", "6"])
    assert (result.status, result.verdict, result.warned) == (0, "match", []), result.text
