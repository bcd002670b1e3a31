"""The fixes for Join, beside what the matrix cannot express: what one device gives, or a refusal by name."""

import gc
import runpy
from pathlib import Path

import pytest

SCENARIO = str(Path(__file__).parents[1] / "workloads" / "join_in_company.py")
STALE, STEPS, SUMS = "join-zero-stale-shard", "join-zero-accumulation", "join-accumulation"
HOOK, UNUSED, STATE = "join-comm-hook", "join-unused-zero-gradient", "join-optimizer-state"
ALL = (STALE, STEPS, SUMS, HOOK, UNUSED, STATE, "unused-parameters", "static-graph-accumulation")
VIEWS = {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-6}
STATIC = {"branch": "rank 0", "inputs": (3, 6, 4), "ddp": {"static_graph": True}}
MID_WINDOW = {"window": 2, "inputs": (3, 6, 1)}
NO_INPUTS = {"inputs": (0, 5, 2), "then": [(3, 3, 3)]}
ZERO = {"zero": True, "optimizer": "momentum"}
EVERYTHING = {**ZERO, "branch": True, "clip": True, "schedule": "lambda", "zero_grad": "after", "hook": "allreduce"}
KEPT_ZEROS = {"zero_grad": "after", "to_none": False}

# Without its fixes, each of these is silently wrong.
SILENT = {
    "clipped and scheduled": ([STALE], {**ZERO, "clip": True, "schedule": "table", "late": True}),
    "synced, mid-window": ([SUMS], {**MID_WINDOW, "zero_grad": "after", "late": True}),
    "unsynced, mid-window": ([SUMS], {**MID_WINDOW, **KEPT_ZEROS, "no_sync": True}),
    "cleared after the forward": ([SUMS], {**MID_WINDOW, "zero_grad": "between", "to_none": False, "branch": True}),
    "cleared in part": ([SUMS], {"window": 3, "no_sync": True, "split": True, "head_window": 2, "to_none": False}),
    "a zero that only one rank has": ([SUMS], {**KEPT_ZEROS, "branch": "late"}),
    "an older hook": ([HOOK], {"by_all": False, "hook": "power_sgd", "late": True}),
    "an older hook, in a group": ([HOOK], {"by_all": False, "hook": "allreduce", "late": True, "group": [0, 1, 2]}),
    "a hook of one's own": ([HOOK], {"by_all": False, "hook": "averaging", "ddp": VIEWS}),
    "a layer of one rank": ([UNUSED], {"branch": True, "inputs": (3, 6, 4)}),
    "a layer of one rank, in a static graph": ([UNUSED], {**STATIC, "then": []}),
    "adam": ([STATE], {"optimizer": "adam", "zero_grad": "after", "branch": "odd", "to_none": False}),
    "fused, with no inputs": ([STATE], {**NO_INPUTS, "optimizer": "fused", "scaler": True, "late": True}),
    "two of each": ([STATE], {"optimizer": "momentum", "split": True, "schedule": "twins", "scaler": "twins"}),
    "two scalers, with no inputs": ([STATE], {**NO_INPUTS, "scaler": "twins", "schedule": "twins"}),
    "two older schedulers": ([STATE], {**NO_INPUTS, "schedule": "twins", "late": True}),
    "some of the ranks": ([STATE], {"optimizer": "adam", "group": [1, 2], "inputs": (4, 1), "schedule": "per_epoch"}),
    **{name: ([STATE], {"schedule": name}) for name in ("lambda", "sequential", "plateau", "by_hand", "tensor")},
}
CURED = {
    **SILENT,
    "a step that overflows": ([STALE], {**ZERO, "scaler": True, "zero_grad": "after", "schedule": "sequential"}),
    "a closure": ([STALE], {**ZERO, "closure": True}),
    "no inputs": ([STALE], {**ZERO, **NO_INPUTS, **KEPT_ZEROS, "ddp": VIEWS}),
    "two optimizers": ([STEPS], {**ZERO, "split": True, "window": 2, "no_sync": True, "by_all": False}),
    "what ZeRO's fix uncovers": ([STEPS], {**EVERYTHING, **MID_WINDOW}),
    "what it uncovers with a hook": ([STALE], {**EVERYTHING, **MID_WINDOW, "by_all": False}),
    "what it uncovers in a static graph": ([STALE], {**ZERO, **STATIC}),
    "views": ([SUMS], {"window": 3, "inputs": (0, 6, 4), "ddp": VIEWS, "to_none": False, "hook": "allreduce"}),
    "a layer last used under no_sync": (
        [SUMS, UNUSED],
        {"window": 3, "no_sync": True, "branch": "late", "inputs": (6, 6, 4), "then": [(3, 3, 3)]},
    ),
    "all, unsynced": (ALL, {**EVERYTHING, **MID_WINDOW, "no_sync": True}),
    "all, reversed": (ALL[::-1], {**EVERYTHING, **MID_WINDOW, "no_sync": True, "ddp": VIEWS}),
    "all, by those that train": (ALL[::-1], {**EVERYTHING, **MID_WINDOW, "by_all": False}),
}
SOUND = {
    "a summing hook": ([HOOK], {"by_all": False, "hook": "summing"}),
    "an older summing hook": ([HOOK], {"by_all": False, "hook": "summing", "late": "after a forward"}),
    "kept zeros": ([SUMS], {**KEPT_ZEROS, "branch": "odd", "inputs": (2, 4, 4), "then": [(1, 1, 1)]}),
    "a window that is thrown away": (
        [SUMS],
        {"window": 2, "no_sync": True, "by_all": False, "inputs": (3, 3, 3), "then": [(0, 2, 2)]},
    ),
    "a plateau of each rank's own": ([STATE], {"schedule": "own_plateau", "then": [(2, 6, 4)] * 2}),
    "a table of rates": ([STATE], {"schedule": "table"}),
    "a static graph": (ALL, {"ddp": {"static_graph": True}, "inputs": (3, 6, 4)}),
    "a static graph with kept zeros": ([UNUSED], {**STATIC, **KEPT_ZEROS}),
    "even inputs": (ALL, {**ZERO, "inputs": (2, 2, 2), "window": 2}),
}
REFUSED = {
    "an early step": (STEPS, {**MID_WINDOW, "zero": True, "early_step": True}),
    "no divisor is right": (SUMS, {**MID_WINDOW, "no_sync": True, "by_all": False}),
    "an odd hook": (HOOK, {"by_all": False, "hook": "odd"}),
    "a hook out of reach": (HOOK, {"by_all": False, "hook": "averaging", "late": "after a forward"}),
    "two older scalers": (STATE, {**NO_INPUTS, "scaler": "twins", "late": True}),
}
ROUNDING = 1e-9  # the model is in float64, and Adam magnifies the rounding of small gradients


def on_three_ranks(launcher, function):
    def run():
        gc.freeze()  # join-optimizer-state would walk through all of torch after each epoch
        return function(runpy.run_path(SCENARIO))

    launcher.preload(["torch.distributed.optim", "torch._dynamo"])
    return launcher.run(run, world_size=3, backend="gloo", timeout=120)


def train(launcher, cases):
    return on_three_ranks(launcher, lambda scenario: {name: scenario["error_of"](*cases[name]) for name in cases})


def wrong(ranks):
    assert not ranks.failures, ranks.failures[0].traceback or ranks.failures[0].text
    return {name for errors in ranks.values() for name, error in errors.items() if not error < ROUNDING}


def test_each_case_has_one_devices_gradients_and_weights(launcher):
    assert wrong(train(launcher, {**CURED, **SOUND})) == set()


def test_without_the_fixes_they_do_not(launcher):
    assert wrong(train(launcher, {name: ((), options) for name, (_, options) in SILENT.items()})) == set(SILENT)


def test_state_that_is_a_ranks_own_is_left_alone(launcher):
    ranks = on_three_ranks(launcher, lambda scenario: scenario["state_of_a_local_layer"]([STATE]))
    assert ranks.values() == [[3, steps, steps, steps, steps] for steps in (1, 2, 3)]


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_cured_is_refused_by_name(launcher, name):
    bug, options = REFUSED[name]
    ranks = train(launcher, {name: ([bug], options)})
    assert bug in ranks.failures[0].text.partition("RuntimeError: ")[2].partition(": ")[0].split(", ")
