"""Strategies that check has no code for: pipelines, layers and sequences cut by hand, and flat shards."""

import pytest

SOUND = (
    *(("pipeline", 2), ("pipeline", 4), ("tensor_parallel", 2), ("context_parallel", 2)),
    *(("flat_shards", 2), ("partitioned_by_hand", 2), ("normalised", 2)),
    pytest.param("flat_shards", 4, marks=pytest.mark.suites),
    *(("with_dtensors", 4), ("pipeline_by_hand", 2), ("flat_and_frozen", 2)),
)
# For each: the bug, and a part of what is said of it.
FAULTS = {
    "pipeline tie_unsynced": ("parameters-outside-ddp", "0.weight"),
    "pipeline stage_clip": ("shard-local-scale", "clips by the norm"),
    "pipeline scaled_again": ("pipeline-divides-again", "scale_grads=False"),
    "context_parallel shifted_after_the_cut": ("cut-changes-the-gradient", "same samples and weights"),
    "tensor_parallel input_gradient_partial": ("parameters-outside-ddp", "embed.weight"),
    "tensor_parallel needless_sum": ("gradients-not-averaged", "head.weight"),
    "tensor_parallel summing_backward": ("gradients-not-averaged", "times"),
    "tensor_parallel copies_in_the_norm": ("update-depends-on-ranks", "count what several ranks hold alike once"),
    "with_dtensors own_samples": ("loss-depends-on-split", "ranks with different samples"),
    "pipeline_by_hand wrong_order": ("cut-changes-the-gradient", "computed for its output"),
    "tensor_parallel reduced_backward_too": ("cut-changes-the-gradient", "same samples and weights"),
    "flat_shards reset_too_often": ("gradient-is-not-the-mean", "first micro-batch weighs"),
    "partitioned_by_hand not_reduced": ("gradient-is-not-the-mean", "relative difference"),
    "partitioned_by_hand norm_of_a_shard": ("shard-local-update", "not element by element"),
    "normalised mean_of_variances": ("loss-depends-on-split", "NormOverAllRanks"),
    "normalised own_checkpoint": ("rank-local-update", "in an evaluation"),
}


@pytest.mark.parametrize(("case", "ranks"), SOUND)
def test_a_sound_job_matches(case, ranks, check, forked, scripts):
    result = check(*forked, "--ranks", ranks, scripts / "split_models.py", case)
    assert (result.verdict, result.warned) == ("match", []), result.text


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found(fault, check, forked, scripts):
    bug, said = FAULTS[fault]
    result = check(*forked, scripts / "split_models.py", *fault.split())
    assert (result.verdict, result.bugs) == ("mismatch", [bug]), result.text
    assert said in " ".join(result.text.split())


def test_a_layer_that_uses_its_ranks_own_batch_is_a_warning_that_names_it(check, forked, scripts):
    result = check(*forked, scripts / "split_models.py", "normalised", "local")
    assert (result.verdict, result.warned) == ("match", ["loss-depends-on-split"]), result.text
    assert "calls Whitened" in result.warnings[0]["cause"]


def test_a_pipeline_that_adds_up_its_stages_norms_is_no_match(check, forked, scripts):
    result = check(*forked, scripts / "split_models.py", "pipeline", "norms_added")
    assert [gap["id"] for gap in result.gaps] == ["gradients-changed"], result.text
