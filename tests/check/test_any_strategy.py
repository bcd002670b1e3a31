"""One small job gets the same verdict however it is spread over the ranks."""

import re

import pytest

DEEPSPEED, SUITES = pytest.mark.deepspeed, pytest.mark.suites


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [
        ("ddp", 2),
        ("fsdp1", 2),
        ("fsdp2", 2),
        ("tp", 2),
        pytest.param("tp", 4, marks=SUITES),
        ("own", 2),
        pytest.param("zero1", 2, marks=[DEEPSPEED, SUITES]),
        pytest.param("zero2", 2, marks=DEEPSPEED),
        pytest.param("zero3", 2, marks=[DEEPSPEED, SUITES]),
    ],
)
def test_a_sound_job_matches(strategy, ranks, check, forked, scripts):
    result = check(*forked, "--ranks", ranks, scripts / "any_strategy.py", strategy)
    assert (result.status, result.verdict) == (0, "match"), result.text


@pytest.mark.parametrize(
    ("strategy", "fault", "ranks", "mentions"),
    [
        ("fsdp1", "token_mean", 2, "token|count"),
        ("tp", "token_mean", 4, "token|count"),
        pytest.param("zero2", "token_mean", 2, "token|count", marks=[DEEPSPEED, SUITES]),
        pytest.param("zero3", "token_mean", 2, "token|count", marks=DEEPSPEED),
        ("ddp", "unsynced_head", 2, r"6\.weight"),
        ("fsdp1", "unsynced_head", 2, r"6\.weight"),
        ("fsdp2", "unsynced_head", 2, r"6\.weight"),
        ("fsdp1", "local_clip", 2, "clip"),
        ("own", "no_reduce", 2, "."),
    ],
)
def test_a_fault_is_found_and_described(strategy, fault, ranks, mentions, check, forked, scripts):
    result = check(*forked, "--ranks", ranks, scripts / "any_strategy.py", strategy, fault)
    assert (result.status, result.verdict) == (1, "mismatch"), result.text
    said = []
    for finding in result.findings:
        said += [finding["summary"], *finding["parameters"], finding["cause"], finding["advice"]]
    assert re.search(mentions, "\n".join(said)), result.text
