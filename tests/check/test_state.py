"""Faults that leave the ranks' gradients equal."""

import pytest

pytestmark = pytest.mark.suites

# For each case: the bug, and a part of the line that is blamed.
FAULTS = {
    "gathered_root": ("optimizer-holds-stale-parameters", "AdamW("),
    "replaced_head": ("optimizer-holds-stale-parameters", "early = "),
    "materialised": ("tied-weights-untied", "to_empty("),
    "assigned": ("tied-weights-untied", "assign=True"),
    "buffer_on_one_rank": ("buffers-differ-at-start", "model(torch.randn"),
    "twin_shards": ("shards-start-alike", "SGD("),
    "shard_norm": ("shard-local-update", "no_grad"),
    "preview": ("trains-in-eval-mode", ".eval()"),
    "evaluation": ("trains-in-eval-mode", ".eval()"),
    "adversaries": ("gradients-leak-between-optimizers", "-critic(fake)"),
    "clipped_by_a_given_norm": ("clip-before-sync", "clip_grads_with_norm_"),
}
SOUND = ("frozen_statistics", "untied_on_purpose", "sharded_before_materialising")
SOUND += (pytest.param("scripted_and_tied", marks=pytest.mark.torchscript),)


@pytest.mark.parametrize("case", FAULTS)
def test_the_fault_is_named_with_its_line(case, check, forked, scripts):
    result = check(*forked, scripts / "state.py", case)
    assert (result.status, result.bugs) == (1, [FAULTS[case][0]]), result.text
    assert FAULTS[case][1] in result.line


@pytest.mark.parametrize("case", [*FAULTS, *SOUND])
def test_the_cured_script_matches(case, check, forked, scripts):
    result = check(*forked, scripts / "state.py", case, "--cured")
    assert (result.verdict, result.warned) == ("match", []), result.text
