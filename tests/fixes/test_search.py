"""Beyond the grid: whatever the model's shape, with the fixes on, real ranks match one device."""

import functools
import json
import os
import runpy
from pathlib import Path
from unittest import mock

from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

from repro.core.cell import Cell, Checkpointing, Optimization, Precision
from repro.core.outcome import Verdict
from repro.matrix.prover import Prover

FIXES = ("static-graph-accumulation", "static-graph-manual-unsynced", "unused-parameters", "checkpoint-ready-twice")
LONG = os.environ.get("DDP_REPRO_SEARCH") == "long"

cells = st.builds(
    Cell,
    static_graph=st.booleans(),
    accumulate_grad_batches=st.integers(1, 5),
    checkpointing=st.sampled_from(Checkpointing),
    optimization=st.sampled_from(Optimization),
    find_unused_parameters=st.booleans(),
    precision=st.sampled_from(Precision),
    workload=st.just("own_models:shaped"),
    framework=st.sampled_from(["torch", "lightning"]),
    world_size=st.integers(1, 4),
)
# Each stop is a block and whether it is checkpointed there. A block that comes twice is shared.
routes = st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1, max_size=6)


def use_buckets_of(size):
    options = Cell.ddp_options
    Cell.ddp_options = lambda cell: {**options(cell), "bucket_cap_mb": size / 2**20}


def searching(examples):
    return settings(
        max_examples=20 * examples if LONG else examples,
        derandomize=not LONG,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@searching(25)
@given(cell=cells, route=routes, unused=st.integers(0, 2), bucket_bytes=st.integers(4, 2000))
@example(Cell(True, 3, "reentrant", workload="own_models:shaped"), [(0, True), (2, False), (0, False)], 1, 100)
def test_any_model_matches_with_the_fixes_on(prover, cell, route, unused, bucket_bytes):
    if not any(checkpointed for _, checkpointed in route):
        cell = cell.changed({"checkpointing": "none"})
    shape = {"route": route, "layers": max(block for block, _ in route) + 1 + unused}
    with mock.patch.dict(os.environ, SHAPE=json.dumps(shape)):
        fresh = Prover(prover.launcher, prover.folders)  # a prover remembers a workload's traits by its name
        attempt = fresh.attempt(cell, FIXES, functools.partial(use_buckets_of, bucket_bytes))
    assert attempt.verdict is Verdict.MATCH, attempt.reason


def failure_of(launcher, scenario, options, world_size=2):
    path = str(Path(__file__).parents[1] / "workloads" / scenario)
    ranks = launcher.run(
        lambda: runpy.run_path(path)["run"](**options), world_size=world_size, backend="gloo", timeout=30
    )
    return ranks.failures[0].text if ranks.failures else ""


# The first value of each dimension is the plain one, to which a failure shrinks.
company = {
    "windows": st.lists(st.tuples(*[st.sampled_from([2, 1, 3])] * 2), min_size=3, max_size=4),
    "hook": st.sampled_from([None, "summing", "fp16", "builtin", "power_sgd", "post_local_sgd"]),
    "model": st.sampled_from(["plain", "scripted", "opaque", "checkpointed"]),
    "wrapper": st.sampled_from(["plain", "subclass", "own_group"]),
    "evaluates": st.booleans(),
    "gradient_as_bucket_view": st.booleans(),
}


@searching(25)
@given(
    options=st.fixed_dictionaries(
        {
            **company,
            "branch": st.sampled_from(["always", "never", "on_rank_0"]),
            "applied": st.sampled_from(["first", "wrapped"]),
        }
    )
)
def test_static_graph_accumulates_in_any_company(launcher, has_torchscript, options):
    assume(has_torchscript or options["model"] != "scripted")
    options = {"bugs": ["static-graph-accumulation"], "static_graph": True, **options}
    assert failure_of(launcher, "ddp_in_company.py", options) == ""


@searching(25)
@given(
    bug=st.sampled_from(["multi-optimizer-unused-parameters", "unused-parameters", "static-graph-changed"]),
    options=st.fixed_dictionaries(
        {
            **company,
            "branch": st.sampled_from(["always", "never", "on_rank_0", "unsynced", "at_first", "later"]),
            "pattern": st.sampled_from(["plain", "two_forwards"]),
        }
    ),
)
def test_the_workarounds_that_search_hold_in_any_company(launcher, has_torchscript, bug, options):
    assume(has_torchscript or options["model"] != "scripted")
    assume((options["model"], options["pattern"]) != ("checkpointed", "two_forwards"))  # checkpoint-ready-twice
    options = {"bugs": [bug], "static_graph": bug == "static-graph-changed", **options}
    assert failure_of(launcher, "ddp_in_company.py", options) == ""


@searching(25)
@given(
    options=st.fixed_dictionaries(
        {
            "reach": st.sampled_from(["call", "list", "dict", "tied", "forward", "frozen", "buffer", "optimized"]),
            "change": st.sampled_from(["in_place", "fused", "foreach", "load_state_dict", "data_write", "data_swap"]),
            "block": st.sampled_from([None, "non_reentrant", "reentrant", "nested", "foreign"]),
            "around": st.sampled_from([None, "autocast", "save_on_cpu", "thread", "older_thread"]),
        }
    )
)
@example(options={"reach": "dict", "change": "data_swap", "block": None, "around": "save_on_cpu"})
def test_stashing_holds_however_a_weight_is_reached_and_changed(launcher, has_torchscript, options):
    assume(has_torchscript or options["reach"] != "optimized")
    assert failure_of(launcher, "stashing_in_company.py", options, world_size=1) == ""
