"""The fixes for Join, beside what the matrix cannot express: one device's weights, or a refusal by name."""

import runpy
from pathlib import Path

import pytest

from repro import fixes

SCENARIO = str(Path(__file__).parents[1] / "workloads" / "join_in_company.py")
STALE, STEPS, SUMS = "join-zero-stale-shard", "join-zero-accumulation", "join-accumulation"
HOOK, UNUSED = "join-comm-hook", "join-unused-zero-gradient"
ALL = (STALE, STEPS, SUMS, HOOK, UNUSED, "unused-parameters", "static-graph-accumulation")
VIEWS = {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-6}
MID_WINDOW = {"window": 2, "inputs": (3, 6, 1)}
EVERYTHING = {"zero": True, "branch": True, "clip": True, "schedule": True, "zero_after": True, "hook": "allreduce"}

CURED = {
    "clipped and scheduled": ([STALE], {"zero": True, "clip": True, "schedule": True, "late": True}),
    "a step that overflows": ([STALE], {"zero": True, "scaler": True, "zero_after": True}),
    "a closure": ([STALE], {"zero": True, "closure": True}),
    "no inputs": ([STALE], {"zero": True, "inputs": (0, 3, 2), "ddp": VIEWS, "to_none": False, "zero_after": True}),
    "two optimizers": ([STEPS], {"zero": True, "split": True, "window": 2, "no_sync": True, "by_all": False}),
    "synced, mid-window": ([SUMS], {**MID_WINDOW, "zero_after": True, "late": True}),
    "unsynced, mid-window": ([SUMS], {**MID_WINDOW, "no_sync": True, "zero_after": True, "to_none": False}),
    "views": ([SUMS], {"window": 3, "inputs": (0, 6, 4), "ddp": VIEWS, "to_none": False, "hook": "allreduce"}),
    "an older hook": ([HOOK], {"by_all": False, "hook": "power_sgd", "late": True}),
    "a hook of one's own": ([HOOK], {"by_all": False, "hook": "averaging", "ddp": VIEWS}),
    "a layer of one rank": ([UNUSED], {"branch": True, "inputs": (3, 6, 4)}),
    "all, unsynced": (ALL, {**EVERYTHING, **MID_WINDOW, "no_sync": True}),
    "all, reversed": (ALL[::-1], {**EVERYTHING, **MID_WINDOW, "no_sync": True, "ddp": VIEWS}),
    "all, synced": (ALL, {**EVERYTHING, **MID_WINDOW}),
    "all, by those that train": (ALL[::-1], {**EVERYTHING, **MID_WINDOW, "by_all": False}),
}
SOUND = {
    "a summing hook": ([HOOK], {"by_all": False, "hook": "summing"}),
    "a static graph": (ALL, {"ddp": {"static_graph": True}, "inputs": (3, 6, 4)}),
    "even inputs": (ALL, {"zero": True, "inputs": (2, 2, 2), "window": 2}),
}
REFUSED = {
    STEPS: {**MID_WINDOW, "zero": True, "early_step": True},
    SUMS: {**MID_WINDOW, "no_sync": True, "by_all": False},
    HOOK: {"by_all": False, "hook": "odd"},
    UNUSED: {"branch": True, "inputs": (1, 3, 3), "ddp": {"static_graph": True, "find_unused_parameters": False}},
}
ROUNDING = 1e-5


def train(launcher, cases):
    def errors():
        error_of = runpy.run_path(SCENARIO)["error_of"]
        return {name: error_of(*case) for name, case in cases.items()}

    launcher.preload(["torch.distributed.optim", "torch._dynamo"])
    return launcher.run(errors, world_size=3, backend="gloo", timeout=120)


def wrong(ranks):
    assert not ranks.failures, ranks.failures[0].traceback or ranks.failures[0].text
    return {name for errors in ranks.values() for name, error in errors.items() if not error < ROUNDING}


def test_each_case_ends_with_one_devices_weights(launcher):
    assert wrong(train(launcher, {**CURED, **SOUND})) == set()


def test_without_the_fixes_they_do_not(launcher):
    silent = ("clipped and scheduled", "synced, mid-window", "unsynced, mid-window", "an older hook")
    cases = {name: ((), CURED[name][1]) for name in (*silent, "a hook of one's own", "a layer of one rank")}
    assert wrong(train(launcher, cases)) == set(cases)


@pytest.mark.parametrize("bug", REFUSED)
def test_what_cannot_be_cured_is_refused_by_name(launcher, bug):
    ranks = train(launcher, {bug: ([bug], REFUSED[bug])})
    assert f"RuntimeError: {bug}: " in ranks.failures[0].text


def test_the_two_fixes_for_zero_stay_alike():
    first, second = (fixes.source(bug).read_text().partition("# From here on")[2] for bug in (STALE, STEPS))
    assert first == second != ""
