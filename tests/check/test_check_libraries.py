"""Other people's trainers, on tiny models. ``nox -s trainers`` runs TRL's; the others run where they are installed."""

import importlib.util

import pytest

DEEPSPEED, SUITES = pytest.mark.deepspeed, pytest.mark.suites
STEPS = ("--steps", "6")


@pytest.mark.trl
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param("sft --zero 2", marks=DEEPSPEED),
        pytest.param("sft --zero 3", marks=[DEEPSPEED, SUITES]),
        pytest.param("dpo", marks=SUITES),
        pytest.param("grpo", marks=SUITES),
    ],
)
def test_a_sound_run_of_trl_matches(arguments, check, forked, scripts):
    result = check(*forked, scripts / "trl_trainers.py", *arguments.split(), options=STEPS)
    assert (result.status, result.verdict) == (0, "match"), result.text


@pytest.mark.trl
@pytest.mark.suites
@pytest.mark.parametrize(
    ("arguments", "bug"),
    [
        pytest.param("sft --zero 2 --fault local_token_count", "unequal-sample-weights", marks=DEEPSPEED),
        pytest.param("sft --zero 3 --fault token_mean", "unequal-sample-weights", marks=DEEPSPEED),
        ("dpo --fault reference_seed", "weights-differ-at-start"),
        ("grpo --fault one_seed", "unsharded-data"),
    ],
)
def test_a_fault_planted_in_a_run_of_trl_is_named(arguments, bug, check, forked, scripts):
    result = check(*forked, scripts / "trl_trainers.py", *arguments.split(), options=STEPS)
    assert (result.status, result.verdict, result.bugs) == (1, "mismatch", [bug]), result.text
    if "grpo" in arguments:
        assert "generated at random, add the rank to the seed" in result.findings[0]["advice"]


@pytest.mark.parametrize(
    ("library", "needs"),
    [
        pytest.param("trl", (), marks=[pytest.mark.trl, SUITES], id="trl with LoRA"),
        pytest.param("sentence_transformers", ("sentence_transformers", "datasets"), id="sentence_transformers"),
        pytest.param("timm", ("timm", "torchvision"), id="timm"),
    ],
)
def test_a_sound_run_of_a_real_trainer_matches(library, needs, check, forked, scripts):
    missing = [name for name in needs if not importlib.util.find_spec(name)]
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")
    result = check(*forked, scripts / "libraries.py", library, options=STEPS)
    assert (result.status, result.verdict, result.warned) == (0, "match", []), result.text


@pytest.mark.cold
def test_a_script_may_import_accelerate_before_torch(check, forked, scripts, tmp_path):
    (tmp_path / "train.py").write_text(
        f"import accelerate, runpy\nrunpy.run_path({str(scripts / 'feeds.py')!r}, run_name='__main__')"
    )
    (tmp_path / "launch.py").write_text(f"import accelerate, runpy\nrunpy.run_path({forked[1]!r}, run_name='__main__')")
    result = check(forked[0], tmp_path / "launch.py", tmp_path / "train.py", "told_by_hand")
    assert (result.status, result.verdict) == (0, "match"), result.text
