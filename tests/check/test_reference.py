"""The references that do not come from the run's own gradients, on real ranks."""

import pytest

RECOMPUTED = {
    "random_state": ("recomputation-differs", "preserve_rng_state", "preserve_rng_state=True"),
    "other_library": ("recomputation-differs", "Frugal.apply", "restore the random state"),
    "changed_flag": ("recomputation-differs", "use_reentrant=True", "flag"),
    "late_flag": ("recomputation-differs", "late_gain", "flag"),
    "stored_loss": ("checkpoint-drops-gradients", "use_reentrant=True", "Return that value"),
    "compiled_wrongly": ("compile-changes-gradients", "torch.compile", "backend="),
    "compiled_branch": ("compile-changes-gradients", "torch.compile", "backend="),
    "compiled_token_mean": ("unequal-sample-weights", "(y > 0).sum()", "count"),
}
HANDED_OVER = {
    "norm_twice": ("gradient-norm-overcounted", "all_reduce(squared)", "local norm"),
    "hook_sum": ("gradients-not-averaged", "register_comm_hook", "hook"),
    "clamping_hook": ("update-depends-on-ranks", "gradient.clamp", "Remove the hook"),
    "limit_by_world": ("update-depends-on-ranks", "clip_grad_norm_", "limit"),
    "norms_added fsdp2": ("update-depends-on-ranks", "gradient.mul_", "squared norm"),
}


def verified(result):
    return " ".join(entry["what"] for entry in result.verified)


@pytest.mark.parametrize("fault", RECOMPUTED)
def test_a_gradient_that_is_not_the_losss_own_is_found(fault, check, forked, scripts):
    bug, line, advice = RECOMPUTED[fault]
    result = check(*forked, scripts / "recomputed.py", fault)
    assert (result.status, result.bugs) == (1, [bug]), result.text
    assert line in result.line
    assert advice in result.findings[0]["advice"]


@pytest.mark.parametrize(("case", "proof"), [("sound", "checkpoints recompute"), ("compiled", "without torch.compile")])
def test_sound_recomputation_is_verified(case, proof, check, forked, scripts):
    result = check(*forked, scripts / "recomputed.py", case)
    assert (result.status, result.verdict) == (0, "match"), result.text
    assert proof in verified(result)


@pytest.mark.parametrize("fault", HANDED_OVER)
def test_a_gradient_that_one_process_would_not_hand_over_is_found(fault, check, forked, scripts):
    bug, line, advice = HANDED_OVER[fault]
    result = check(*forked, scripts / "handed_over.py", *fault.split())
    assert (result.status, result.bugs) == (1, [bug]), result.text
    assert line in result.line
    assert advice in result.findings[0]["advice"]


@pytest.mark.parametrize(
    ("case", "proof"),
    [
        ("sound", "one process hands"),
        ("squares_added fsdp2", "one process hands"),
        ("sound_never_alone", "moving gradient"),
    ],
)
def test_hooks_and_clipping_that_one_process_would_do_alike_are_verified(case, proof, check, forked, scripts):
    result = check(*forked, scripts / "handed_over.py", *case.split())
    assert (result.status, result.verdict) == (0, "match"), result.text
    assert proof in verified(result)
