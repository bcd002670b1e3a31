"""More kinds of fault, the habits that must not be taken for one, and each launcher."""

import sys
from pathlib import Path

import pytest

SLIPS = {
    "detached": ("parameter-cut-off", "self.stem(x)"),
    "sampler_seed": ("unsharded-data", "DataLoader("),
    "own_shuffle": ("unsharded-data", "DataLoader("),
    "four_shards": ("samples-left-out", "DataLoader("),
    "no_set_epoch": ("sampler-epoch-not-set", "DataLoader("),
    "late_load": ("weights-differ-at-start", "load_state_dict"),
    "own_teacher": ("weights-differ-at-start", "teacher(x)"),
    "autograd_grad": ("gradients-without-backward", "optimizer.step"),
    "early_zero_grad": ("micro-batches-discarded", "loss.backward"),
    "no_zero_grad": ("gradients-not-zeroed", "optimizer.step"),
    "summed": ("gradients-not-averaged", "all_reduce(parameter.grad)"),
    "early_clip": ("clip-before-sync", "clip_grad_norm_"),
    "masked": ("unequal-sample-weights", "mask.sum()"),
    "sliced_backward": ("collective-drops-gradients", "all_gather"),
    "reduced_loss": ("collective-drops-gradients", "all_reduce(loss)"),
    "two_backwards": ("second-backward-unsynced", "loss.backward"),
    "nan": ("not-finite", "loss.backward"),
    "local_scale": ("rank-local-update", "optimizer.step"),
    "skipped_batch": ("uneven-inputs", "loss.backward"),
    "lone_collective": ("collective-mismatch", "dist.broadcast"),
}
REPORTED = {
    "sync_flag": ("mismatch", ["last-backward-unsynced"]),
    "codebook_optimizer": ("mismatch", ["backward-inside-forward"]),
    "pl_stop_request": ("hang", ["collective-mismatch"]),
    "codebook_average": ("match", ["rank-local-buffer"]),
    "codebook_average --cured": ("match", []),
    "sharpness": ("match", []),
    "boxes": ("match", []),
}


def slow(names, *long):
    """A hang takes eight seconds to be sure of, and a real launcher imports torch in every process."""
    return [pytest.param(name, marks=[pytest.mark.suites] if name in long else []) for name in names]


@pytest.mark.parametrize("fault", slow(SLIPS, "skipped_batch", "lone_collective"))
def test_a_slip_is_named_with_its_line(fault, check, forked, scripts):
    result = check(*forked, scripts / "slips.py", fault)
    assert (result.status, result.bugs) == (1, [SLIPS[fault][0]]), result.text
    assert SLIPS[fault][1] in result.line


@pytest.mark.parametrize("script", slow(REPORTED, "pl_stop_request"))
def test_scripts_from_further_reports(script, check, forked, scripts):
    name, *arguments = script.split()
    result = check(*forked, scripts / "reported" / f"{name}.py", *arguments)
    assert (result.verdict, result.bugs + result.warned) == REPORTED[script], result.text


@pytest.mark.parametrize(
    "habit", ["everyday", "by_hand", "gan", "contrastive", "spare_layers", "sliced", "joined", "inner_loop", "mixup"]
)
def test_a_habit_is_no_fault(habit, check, forked, scripts):
    result = check(*forked, scripts / "habits.py", habit)
    assert (result.status, result.verdict) == (0, "match"), result.text


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("local_sgd", "local SGD"),
        ("root_of_a_mean", "no sum or mean"),
        ("no_optimizer", "never stepped"),
        ("adaptive_weight", "differs between ranks"),
    ],
)
def test_a_comparison_that_cannot_run_is_inconclusive(habit, reason, check, forked, scripts):
    result = check(*forked, scripts / "habits.py", habit)
    assert (result.status, result.verdict, result.findings) == (3, "inconclusive", []), result.text
    assert reason in result.reason


LAUNCHERS = ("spawn", "ddp", "ddp_spawn", "fabric", "accelerate", "trainer")


@pytest.mark.parametrize("launcher", slow(LAUNCHERS, "spawn", "ddp_spawn", "fabric", "accelerate"))
def test_each_launcher_matches_and_leaves_the_checkpoints(launcher, check, torchrun, port, scripts, work):
    (work / "out" / "checkpoint-1").mkdir(parents=True)
    (work / "out" / "last.ckpt").write_text("precious")
    accelerate = [Path(sys.executable).with_name("accelerate"), "launch", "--multi_gpu", "--num_processes", "2"]
    start = {"trainer": torchrun, "accelerate": [*accelerate, "--main_process_port", port]}
    result = check(*start.get(launcher, [sys.executable]), scripts / "launchers.py", launcher)
    assert (result.status, result.verdict) == (0, "match"), result.text
    assert result.steps >= 6
    assert sorted(path.name for path in work.rglob("*")) == ["checkpoint-1", "last.ckpt", "out"]
    assert (work / "out" / "last.ckpt").read_text() == "precious"


@pytest.mark.suites
def test_the_rank_that_raised_is_blamed_although_its_peer_fails_too(check, scripts):
    result = check(sys.executable, scripts / "launchers.py", "spawn", "--fail")
    assert (result.verdict, result.bugs) == ("crash", [None])
    assert (result.failures[0]["rank"], result.failures[0]["type"]) == (1, "KeyError")
    assert "raise KeyError" in result.line


def test_a_killed_rank_is_blamed(check, forked, scripts):
    result = check(*forked, scripts / "slips.py", "killed")
    assert (result.verdict, result.failures[0]["rank"], result.failures[0]["ending"]) == ("crash", 1, "died")


def test_an_errors_text_cannot_steer_the_terminal(check, forked, scripts):
    result = check(*forked, scripts / "slips.py", "raises")
    assert "\x1b" not in result.text
    assert "ValueError: bad \\x1b[2J sample" in result.text


@pytest.mark.suites
@pytest.mark.parametrize(("backward", "bugs"), [("plain", ["accumulation-scale"]), ("accelerator", [])])
def test_a_backward_that_bypasses_accelerates_division_is_found(backward, bugs, check, forked, scripts):
    result = check(*forked, scripts / "reported" / "undivided.py", backward)
    assert (result.status, result.bugs) == (len(bugs), bugs), result.text
