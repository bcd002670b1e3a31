"""FSDP2, HSDP, Join, and the strategies beside them."""

from importlib.metadata import version

import pytest

from repro import catalogue

# For each case: its ranks, the verdict, and the bugs.
CASES = {
    "everyday": (2, "match", []),
    "mixed_precision": (2, "match", []),
    "hybrid": (4, "match", []),
    "hybrid_skipped_unit": (4, "mismatch", ["hsdp-skipped-unit"]),
    "local_clip": (2, "mismatch", ["shard-local-scale"]),
    "same_data": (2, "mismatch", ["unsharded-data"]),
    "synced_too_early": (2, "mismatch", ["last-backward-unsynced"]),
    "rank_branch": (2, "mismatch", ["fsdp2-rank-branch"]),
    "unused_zeros": (2, "mismatch", ["fsdp-unused-zero-gradient"]),
    "first_fsdp_same_data": (2, "mismatch", ["unsharded-data"]),
    "tensor_parallel": (4, "match", []),
    "skipped_bucket": (2, "mismatch", ["skip-unused-divides-gradient"]),
    "joined": (2, "match", []),
    "joined_synced_twice": (2, "mismatch", ["join-accumulation"]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_sharded_or_uneven_run_is_judged(case, check, forked, scripts):
    ranks, *expected = CASES[case]
    if case == "hybrid_skipped_unit" and not catalogue.find("hsdp-skipped-unit").affected[0].covers(version("torch")):
        expected = ["match", []]  # this torch has fixed it
    result = check(*forked, "--ranks", ranks, scripts / "sharded.py", case)
    assert [result.verdict, result.bugs] == expected, result.text


def test_a_unit_that_only_one_rank_runs_is_named_whether_it_hangs_or_aborts(check, forked, scripts):
    assert check(*forked, scripts / "sharded.py", "unit_on_one_rank").bugs == ["fsdp2-rank-branch"]
