"""``check-resume`` on real ranks. scripts/resuming says what each word does."""

import importlib.util
import json
import shlex
import subprocess
from pathlib import Path

import pytest

RANDOM = "resume-loses-random-state"
PLACE = "resume-loses-place"
NEEDS_TORCHDATA = pytest.mark.skipif(not importlib.util.find_spec("torchdata"), reason="torchdata is not installed")


def long(*values, marks=()):
    """Left to ``nox -s suites``."""
    return pytest.param(*values, marks=[pytest.mark.suites, *marks])


def with_deepspeed(*values):
    return long(*values, marks=[pytest.mark.deepspeed, pytest.mark.cold])


def source(location):
    file, _, number = location.rpartition(":")
    return Path(file).read_text().splitlines()[int(number) - 1]


SOUND = [
    "by_hand.py unseeded dict-average scaled best",
    long("by_hand.py slices noise flat-average remaining"),
    long("by_hand.py mid-window"),
    long("by_hand.py accumulates draws"),
    "with_dcp.py async",
    long("with_dcp.py"),
    long("with_dcp.py fsdp1"),
    *(long(f"with_lightning.py {word}") for word in ("", "async", "by-steps", "mid-epoch")),
    *(long(f"with_accelerate.py {word}") for word in ("", "mid-epoch")),
    long("with_trainer.py resume"),
    with_deepspeed("with_deepspeed.py zero2"),
    with_deepspeed("with_deepspeed.py zero3"),
]


@pytest.mark.parametrize("line", SOUND)
def test_a_sound_resume_matches_down_to_its_gradients(line, check_resume):
    result = check_resume(line)
    assert (result.status, result.verdict, result.warned, result.steps) == (0, "match", [], 5), result.text
    assert [each["error"] for each in result.verified if "gradients" in each["what"]] == [0]


LOST = [
    long("by_hand.py unseeded no-weights", ["resume-loses-weights"], "5 of the 5 trained weights"),
    long("by_hand.py unseeded no-weights no-optimizer", ["resume-from-scratch"], "starts from scratch"),
    long("by_hand.py no-buffers no-random", ["resume-loses-weights"], "buffers of model"),
    long("by_hand.py no-scheduler", ["resume-loses-schedule"], "the learning rates differ after 6 of its steps"),
    long("by_hand.py scaled no-scaler", ["resume-loses-loss-scale"], "scale is 4 where it should be 8"),
    long("by_hand.py dict-average no-average", ["resume-loses-average"], "average.shadow"),
    long("by_hand.py flat-average no-average", ["resume-loses-average"], "average.shadow"),
    ("by_hand.py dict-average no-count no-random", ["resume-loses-average"], "at step 6"),
    long("by_hand.py no-position noise no-random", [PLACE], "repeats the batch of step 1"),
    long("by_hand.py slices no-position", [PLACE], "repeats the batch of step 1"),
    long("by_hand.py slices no-position noise", [PLACE], "from the same random state"),
    long("by_hand.py new-split", ["resume-changes-dataset"], "Subset holds other samples"),
    long("by_hand.py augmented no-random new-labels", ["resume-changes-dataset"], "other samples or labels"),
    long("by_hand.py no-train", ["resume-changes-mode"], "run in eval mode"),
    long("by_hand.py mid-window no-gradients no-random", ["resume-loses-window"], "1 of the 2 micro-batches"),
    long("by_hand.py no-warm-up no-random", ["resume-differs"], "other gradients at step 5"),
    long("by_hand.py raises", [None], "in the resumed run, rank"),
    long("with_dcp.py optimizer", ["resume-loses-optimizer"], "set_optimizer_state_dict"),
    long("with_dcp.py partial", ["resume-loses-optimizer"], "allow_partial_load"),
    long("with_dcp.py broadcast", ["broadcast-load-hangs"], "in the resumed run, the ranks wait"),
    long("with_dcp.py empty-shard", ["fsdp-empty-shard-load"], "Missing key in checkpoint"),
    ("with_lightning.py average", ["resume-loses-average"], "Give its callback state_dict"),
    long("with_lightning.py workers", [PLACE], "repeats the batch of step 1"),
    long("with_lightning.py stateful", [PLACE], "it is in epoch 2", marks=[NEEDS_TORCHDATA]),
    long("with_lightning.py window", ["resume-loses-window"], "every_n_train_steps"),
    long("with_accelerate.py scheduler", ["resume-loses-schedule"], "register_for_checkpointing"),
    long("with_accelerate.py shuffle", [PLACE], "use_seedable_sampler"),
    long("with_accelerate.py window", ["resume-loses-window"], "sync_gradients"),
    long("with_trainer.py", ["resume-from-scratch"], "resume_from_checkpoint"),
    *(long(f"with_trainer.py resume {word}", [PLACE], "repeats") for word in ("no-skip", "by-length", "stream")),
    with_deepspeed(
        "with_deepspeed.py optimizer", ["resume-loses-optimizer", "resume-loses-schedule"], "load_optimizer_states"
    ),
    with_deepspeed("with_deepspeed.py zero3 scheduler", ["resume-loses-schedule"], "load_lr_scheduler_states"),
]


@pytest.mark.parametrize(("line", "bugs", "says"), LOST)
def test_what_is_lost_is_named(line, bugs, says, check_resume):
    result = check_resume(line)
    assert (result.status, result.bugs) == (1, bugs), result.text
    assert says in " ".join(result.text.split())


@pytest.mark.suites
@pytest.mark.parametrize(
    ("line", "warning"),
    [
        *(
            (f"by_hand.py {words} no-random", RANDOM)
            for words in ("", "mid-window", "augmented", "slices noise", "draws")
        ),
        ("by_hand.py rank-0-random", "resume-draws-alike"),
        ("with_dcp.py early-save", "checkpoint-takes-a-step"),
    ],
)
def test_a_warning_leaves_the_verdict_alone(line, warning, check_resume):
    result = check_resume(line)
    assert (result.status, result.verdict, result.warned) == (0, "match", [warning]), result.text


@pytest.mark.parametrize(
    ("line", "options", "gap", "says"),
    [
        (
            "by_hand.py",
            ["--steps", "3"],
            "nothing-saved",
            "no checkpoint was saved in 3 optimizer steps. Have the job save sooner",
        ),
        long("by_hand.py never", [], "nothing-saved", "save sooner"),
        long("by_hand.py", ["--checkpoint", "9"], "nothing-saved", "saved only after step 4, 8, 12, 16"),
        long("by_hand.py short", [], "nothing-compared", "takes no step after its checkpoint"),
        long("by_hand.py thread live", [], "save-races-training", "Clone the state"),
        long("by_hand.py slices no-position noise no-random", [], "samples-unknown", "other samples or other noise"),
    ],
)
def test_what_cannot_be_told_is_inconclusive(line, options, gap, says, check_resume):
    result = check_resume(line, *options)
    assert (result.status, result.verdict, [each["id"] for each in result.gaps]) == (3, "inconclusive", [gap])
    assert says in result.reason


def test_a_finding_has_both_lines_and_report_opens_it(check_resume, cli, tmp_path):
    page = tmp_path / "resume.html"
    result = check_resume("by_hand.py", "--html", page, then="by_hand.py no-optimizer")
    assert (result.kind, result.bugs, result.then[-1]) == ("check-resume", ["resume-loses-optimizer"], "no-optimizer")
    tried = result.checkpoint
    assert (tried["number"], tried["step"], Path(tried["path"]).name) == (1, 4, "last.pt")
    assert "torch.save(" in result.line
    assert "torch.load(" in source(tried["loaded_at"])
    assert f"{tried['loaded_at']} loads it" in result.findings[0]["cause"]
    (tmp_path / "resume.json").write_text(json.dumps(vars(result)))
    written = page.read_text()
    assert cli("report", tmp_path / "resume.json", "--html", page)[0] == 0
    assert page.read_text() == written
    assert "after optimizer step 4" in written


@pytest.mark.suites
def test_a_later_checkpoint_shows_what_the_first_hides(check_resume):
    assert check_resume("by_hand.py no-epoch").verdict == "match"
    result = check_resume("by_hand.py no-epoch", "--checkpoint", "2")
    assert (result.bugs, result.checkpoint["step"]) == ([PLACE], 8)
    assert "tried: checkpoint 2" in result.text


@pytest.mark.suites
def test_choosing_an_export_of_the_weights_is_no_fault_of_the_script(check_resume):
    result = check_resume("by_hand.py best", "--checkpoint", "1")
    assert (result.verdict, result.bugs) == ("inconclusive", [])
    assert "best.pt, which has no optimizer state" in result.reason


@pytest.mark.suites
def test_a_checkpoint_that_counts_only_once_the_next_is_saved_is_found(check_resume):
    result = check_resume("by_hand.py late-mark")
    assert (result.verdict, result.warned, result.checkpoint["step"]) == ("match", [], 12), result.text
    assert check_resume("by_hand.py late-mark", "--checkpoint", "2").warned == ["resume-skips-checkpoint"]


@pytest.mark.suites
@pytest.mark.parametrize("ranks", ["1", "3"])
def test_on_other_ranks_only_the_state_is_compared(ranks, check, forked, scripts):
    script = scripts / "resuming" / "by_hand.py"
    then = shlex.join([*forked, "--ranks", ranks, str(script), "no-optimizer"])
    result = check(*forked, script, options=["--then", then], name="check-resume")
    assert (result.bugs, [gap["id"] for gap in result.gaps]) == (["resume-loses-optimizer"], ["nothing-compared"])


@pytest.mark.parametrize("word", ["slow-shard", long("thread")])
def test_a_half_written_checkpoint_is_never_taken(word, check_resume):
    result = check_resume(f"by_hand.py {word}")
    assert (result.verdict, result.checkpoint["step"]) == ("match", 4), result.text


@pytest.mark.suites
def test_real_checkpoints_are_resumed_from_and_left_as_they_were(level, check_resume, forked, scripts, work):
    subprocess.run([*forked, scripts / "resuming" / "by_hand.py", "short"], cwd=work, check=True)
    before = {path: path.read_bytes() for path in work.iterdir()}
    result = check_resume("by_hand.py rotates")
    assert (result.verdict, result.checkpoint["step"]) == ("match", 4), result.text
    assert {path: path.read_bytes() for path in work.iterdir()} == before


@pytest.mark.suites
def test_a_job_that_ends_at_its_checkpoint_still_has_its_state_compared(check_resume):
    assert check_resume("by_hand.py short", then="by_hand.py no-optimizer").bugs == ["resume-loses-optimizer"]


@pytest.mark.suites
def test_unshielded_ends_the_job_before_it_replaces_its_checkpoint(check_resume, work):
    result = check_resume("by_hand.py", "--unshielded")
    assert (result.verdict, result.checkpoint["step"], result.steps) == ("match", 4, 4), result.text
    assert (work / "last.pt").exists()


@pytest.mark.parametrize(
    ("word", "bugs", "warned", "line"),
    [
        ("no-optimizer", [], ["resume-loses-optimizer"], "torch.save("),
        long("no-scheduler", [], ["resume-loses-schedule"], "torch.save("),
        ("prefixed", ["load-matches-no-key"], [], "strict=False"),
        long("retries", [], [], ""),
        long("evaluates", [], [], ""),
    ],
)
def test_check_compares_a_save_and_a_load_in_one_launch(word, bugs, warned, line, check, forked, scripts):
    result = check(*forked, scripts / "resuming" / "in_one_launch.py", word)
    assert (result.bugs, result.warned, result.gaps) == (bugs, warned, []), result.text
    assert line in result.line
    assert any("ddp-repro check-resume" in limit for limit in result.not_checked)
