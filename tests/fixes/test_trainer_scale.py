"""With the fix, the HF Trainer gives one device's gradient and loss, or refuses. The workload runs in the ranks."""

import runpy
from pathlib import Path

import pytest

SCENARIO = str(Path(__file__).parents[1] / "workloads" / "trainer_in_company.py")
REFUSED = "trainer-loss-scale: the loss of OwnMean ignores num_items_in_batch"

# Each case is a model and the arguments of the workload's ``error``.
QUICK = {
    "a mean": ("classifier", {}),
    "a counted sum": ("causal", {}),
    "a counted sum beside a router's mean": ("router", {}),
    "a model that draws from numpy": ("audio", {}),
    "a short last window": ("router", {"gradient_accumulation_steps": 3}),
    "a first batch without labels": ("causal", {"first_is_unlabelled": True}),
    "a subclass that passes the loss on": ("router", {"trainer": "PassesOn"}),
    "a subclass that counts": ("causal", {"trainer": "Counts"}),
    "a subclass that divides its own mean": ("classifier", {"trainer": "OwnMeanDivided"}),
    "a subclass that divides the Trainer's loss": ("classifier", {"trainer": "MakesUp"}),
    "a training_step of its own": ("classifier", {"trainer": "OwnStep"}),
}
MORE = {
    **{name: (name, {}) for name in ("bert", "masked", "t5", "bart", "whisper", "gpt2", "no_router", "wrapped")},
    "tokens counted on each device": ("router", {"average_tokens_across_devices": False}),
    "a mean, with tokens counted on each device": ("bert", {"average_tokens_across_devices": False}),
    "three steps": ("router", {"gradient_accumulation_steps": 3, "micro_batches": 3}),
    "checkpoints": ("router", {"gradient_checkpointing": True}),
    "label smoothing": ("classifier", {"label_smoothing_factor": 0.1}),
    "compute_loss_func": ("causal", {"trainer": "with_loss_function"}),
    "a subclass that reads the outputs": ("causal", {"trainer": "ReadsOutputs"}),
    "a subclass that says it has a mean": ("classifier", {"trainer": "SaysSo"}),
    "a mean of its own without accumulation": ("classifier", {"trainer": "OwnMean", "micro_batches": 1}),
    "compiled": ("causal", {"trainer": "PassesOn", "torch_compile_backend": "eager"}),
}


def errors(folder, cases):
    error = runpy.run_path(SCENARIO)["error"]
    return {name: error(folder, model, **options) for name, (model, options) in cases.items()}


def test_means_are_averaged_and_counted_sums_are_left_alone(spawn, tmp_path):
    others = {"unfixed": ("classifier", {"bugs": ()}), "own mean": ("classifier", {"trainer": "OwnMean"})}
    for found in spawn(errors, str(tmp_path), {**QUICK, **others}, world_size=2, timeout=300):
        assert found.pop("unfixed") == pytest.approx(3, abs=1e-3)  # four times too large
        assert REFUSED in found.pop("own mean")
        assert found == pytest.approx(dict.fromkeys(QUICK, 0), abs=1e-4)


@pytest.mark.suites
@pytest.mark.parametrize("world_size", [1, 2])
def test_other_models_and_settings_get_one_devices_gradient(spawn, tmp_path, world_size):
    for found in spawn(errors, str(tmp_path), MORE, world_size=world_size, timeout=600):
        assert found == pytest.approx(dict.fromkeys(MORE, 0), abs=1e-4)
