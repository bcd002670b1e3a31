"""Faults from public reports: check names each with its line, and passes the script once that line is cured."""

from typing import NamedTuple

import pytest
from test_check_scripts import slow


class Case(NamedTuple):
    verdict: str
    bug: str
    step: int
    line: str
    cure: tuple[str, str] | None  # None where check's own second run is the cured one
    verified_fix: str | None = None


CASES = {
    "module_bypass": Case("mismatch", "forward-bypasses-ddp", 1, "core.loss", ("core.loss(", "model(")),
    "nosync_off_by_one": Case("mismatch", "last-backward-unsynced", 1, "model(x)", ("= i % A", "= (i + 1) % A")),
    "unfreeze_after_wrap": Case(
        "mismatch", "unfrozen-after-wrap", 3, "_(True)", ("_(True)", "_(True); del model; model = DDP(net)")
    ),
    "loss_params_outside": Case(
        "mismatch", "parameters-outside-ddp", 1, "criterion.parameters", ("= CentreLoss()", "= DDP(CentreLoss())")
    ),
    "local_lr_schedule": Case(
        "mismatch", "rank-local-learning-rate", 3, "plateau.step", (".clone()", ".clone(); dist.all_reduce(metric)")
    ),
    "pl_plain_backward": Case(
        "mismatch", "lightning-plain-backward", 1, "loss.backward()", ("loss.backward()", "self.manual_backward(loss)")
    ),
    "token_mean": Case(
        "mismatch",
        "unequal-sample-weights",
        1,
        "cross_entropy",
        (
            "loss = F.cross_entropy(logits, y.flatten()) / ACCUM",
            "count = sum((y != -100).sum() for _, y in window); dist.all_reduce(count); "
            "loss = F.cross_entropy(logits, y.flatten(), reduction='sum') * world / count",
        ),
    ),
    "gather_nograd": Case("mismatch", "collective-drops-gradients", 1, "dist.all_gather", None),
    "unsharded_data": Case(
        "mismatch", "unsharded-data", 1, "DataLoader(", ("// world)", "// world, sampler=range(rank, 32, world))")
    ),
    "acc_scheduler": Case(
        "mismatch",
        "scheduler-steps-per-process",
        2,
        "decay.step",
        (", decay = accelerator.prepare(net, opt, loader, decay)", " = accelerator.prepare(net, opt, loader)"),
    ),
    "ckpt_frozen_input": Case("mismatch", "checkpoint-drops-gradients", 1, "=True", None, "checkpoint-ready-twice"),
    "clip_before_unscale": Case(
        "mismatch", "clip-before-unscale", 1, "clip_grad", ("nn.utils.clip", "scaler.unscale_(opt); nn.utils.clip")
    ),
    "pl_last_window": Case(
        "mismatch",
        "short-accumulation-window",
        3,
        "mse_loss",
        ("return loss", "return loss * 4 / min(4, self.trainer.num_training_batches - batch_idx // 4 * 4)"),
    ),
    "hf_custom_loss": Case(
        "mismatch",
        "accumulation-scale",
        1,
        "cross_entropy",
        ("(Trainer):", "(Trainer):\n    loss_is_scaled_for_ga = False"),
    ),
    "uneven_inputs": Case("hang", "uneven-inputs", 5, "backward", ("len(X), 4)", "len(X) - 4, 4)")),
    "rank0_eval": Case("hang", "forward-on-one-rank", 3, "held_out", ("model(held_out", "net(held_out")),
    "routed_experts": Case("crash", "unused-parameters", 4, "model(x, route)", None, "unused-parameters"),
    "static_graph_changes": Case("crash", "static-graph-changed", 4, "with_aux", None, "static-graph-changed"),
    "pl_gan_toggle": Case(
        "crash", "multi-optimizer-unused-parameters", 2, "manual_backward", None, "multi-optimizer-unused-parameters"
    ),
    "bucket_view_detach": Case("crash", "bucket-view-detach", 2, "detach_()", ("p.grad.detach_()", "pass")),
}
SOUND = (
    "gather_with_grad",
    "nosync_backward_only",
    "bn_two_forwards",
    "pl_static_manual",
    "everyday_raw",
    "sound_bf16",
    "sound_local_negatives",
    "sound_lr_scaled",
    "sound_summed_loss",
)


@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_named_with_its_step_and_line(name, check, forked, scripts):
    case, result = CASES[name], check(*forked, scripts / "cases" / f"{name}.py")
    assert (result.status, result.verdict, result.bugs) == (1, case.verdict, [case.bug]), result.text
    assert result.findings[0]["step"] == case.step
    assert case.line in result.line
    assert result.verified_fix == case.verified_fix
    if case.verdict == "hang":
        assert [failure["rank"] for failure in result.failures] == [0, 1]
        assert "rank 1 waits in barrier at" in result.findings[0]["ranks"][1]
    if name == "routed_experts":
        assert result.failures[0]["rank"] == 1
        assert result.findings[0]["parameters"] == ["experts.1.weight", "experts.1.bias"]


@pytest.mark.parametrize(
    "name",
    slow((name for name, case in CASES.items() if case.cure), "hf_custom_loss", "pl_last_window", "pl_plain_backward"),
)
def test_the_cured_script_matches(name, check, forked, scripts, work):
    source = (scripts / "cases" / f"{name}.py").read_text()
    assert source.count(CASES[name].cure[0]) == 1
    (work / "train.py").write_text(source.replace(*CASES[name].cure))
    result = check(*forked, "train.py")
    assert (result.status, result.verdict, result.findings) == (0, "match", []), result.text


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_script_matches(name, check, forked, scripts):
    result = check(*forked, scripts / "cases" / f"{name}.py")
    assert (result.status, result.verdict, result.findings) == (0, "match", []), result.text
    assert f"no fault found in {result.steps} steps" in result.text
    assert "not checked:" in result.text


def test_a_token_mean_shows_through_shuffling_dropout_and_batchnorm(check, forked, scripts, monkeypatch):
    monkeypatch.setenv("BUG", "1")
    result = check(*forked, "--ranks", "3", scripts / "cases" / "everyday_raw.py")
    assert (result.world_size, result.bugs) == (3, ["unequal-sample-weights"])
    assert "/ count" in result.line
    assert any(m["comparison"] == "large_batch" and m["error"] > 0.01 for m in result.measures)
