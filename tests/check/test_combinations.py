"""Features of torch and its libraries that go wrong together: each fault is named, and its advice cures it."""

import pytest

pytestmark = pytest.mark.suites


def with_deepspeed(*values):
    return pytest.param(*values, marks=pytest.mark.deepspeed)


@pytest.fixture
def checked(check, forked, scripts):
    """The job is the number of ranks, and then the script's words."""
    return lambda job: check(*forked, "--ranks", job[0], scripts / "combinations.py", *job.split()[1:])


@pytest.mark.parametrize(
    ("job", "verdict", "bug"),
    [
        ("2 tp_tied", "mismatch", "tied-weights-untied"),
        ("2 tp_clipped", "crash", "clip-mixes-meshes"),
        ("4 tp_clipped", "crash", "clip-mixes-meshes"),
        ("4 tp_replicated", "mismatch", "optimizer-holds-stale-parameters"),
        ("4 pipeline InterleavedZeroBubble ddp shapes", "mismatch", "zero-bubble-ddp-unsynced"),
        ("4 pipeline 1F1B replicate", "mismatch", "pipeline-replicate-unsynced"),
        ("2 pipeline 1F1B accumulated", "mismatch", "pipeline-divides-again"),
        ("2 pipeline ZBVZeroBubble tied", "mismatch", "pipeline-divides-again"),
        ("4 pipeline InterleavedZeroBubble fsdp2", "mismatch", "zero-bubble-loses-gradients"),
        with_deepspeed("2 accelerated deepspeed", "mismatch", "accelerate-clip-ignored"),
        ("2 broadcast_load", "hang", "broadcast-load-hangs"),
        ("2 one_output", "crash", "fsdp-empty-shard-load"),
        with_deepspeed("2 zero_experts 2", "mismatch", "deepspeed-rank-branch"),
        with_deepspeed("2 zero_experts 3", "crash", "deepspeed-rank-branch"),
    ],
)
def test_a_fault_is_named(job, verdict, bug, checked):
    result = checked(job)
    assert (result.verdict, result.bugs) == (verdict, [bug]), result.text


@pytest.mark.parametrize(
    "job",
    [
        "2 tp_tied tied_again",
        "2 tp_clipped by_mesh",
        "4 tp_clipped by_mesh",
        "4 tp_replicated with_fsdp",
        "4 pipeline GPipe ddp shapes",
        "4 pipeline Interleaved1F1B ddp shapes",
        "4 pipeline Interleaved1F1B fsdp2",
        "4 pipeline 1F1B with_fsdp",
        "2 pipeline 1F1B accumulated divided_by_hand",
        "2 broadcast_load in_two_calls",
        "2 one_output planner",
        "2 one_output mesh",
        with_deepspeed("2 zero_experts 2 all_run"),
        with_deepspeed("2 zero_experts 0"),
        "2 accelerated",
        with_deepspeed("2 accelerated deepspeed configured"),
    ],
)
def test_the_advice_cures_it(job, checked):
    result = checked(job)
    assert (result.verdict, result.warned) == ("match", []), result.text


@pytest.mark.parametrize(
    ("words", "verdict", "bugs"), [("", "crash", ["fsdp-empty-shard-load"]), ("planner", "match", [])]
)
def test_a_resume_from_an_empty_shard_is_named_and_cured(words, verdict, bugs, check_resume):
    result = check_resume(f"one_output.py {words}")
    assert (result.verdict, result.bugs) == (verdict, bugs), result.text


@pytest.mark.parametrize(
    "job", ["4 pipeline InterleavedZeroBubble fsdp2 kept", "2 pipeline ZBVZeroBubble tied divided_by_hand"]
)
def test_a_sound_zero_bubble_schedule_is_neither_blamed_nor_verified(job, checked):
    result = checked(job)
    assert (result.bugs, [gap["id"] for gap in result.gaps]) == ([], ["gradients-set-by-hand"]), result.text


def test_a_job_that_accelerate_moves_from_fsdp_to_ddp_is_no_match(checked):
    result = checked("2 accelerated fsdp")
    assert (result.verdict, result.warned) == ("inconclusive", ["accelerate-fsdp-ignored"]), result.text
