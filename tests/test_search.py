"""Beyond the grid: whatever the model's shape, with the fixes on, real ranks match one device."""

import functools
import json
import os
from unittest import mock

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from repro.cell import Cell, Checkpointing, Optimization, Precision
from repro.outcome import Verdict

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
    from repro.training import drivers

    options = drivers.ddp_options
    for name in ("torch", "lightning_setup"):
        module = __import__(f"{drivers.__name__}.{name}", fromlist=["ddp_options"])
        module.ddp_options = lambda cell: {**options(cell), "bucket_cap_mb": size / 2**20}


@settings(
    max_examples=500 if LONG else 25,
    derandomize=not LONG,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(cell=cells, route=routes, unused=st.integers(0, 2), bucket_bytes=st.integers(4, 2000))
@example(Cell(True, 3, "reentrant", workload="own_models:shaped"), [(0, True), (2, False), (0, False)], 1, 100)
def test_any_model_matches_with_the_fixes_on(prover, cell, route, unused, bucket_bytes):
    if not any(checkpointed for _, checkpointed in route):
        cell = cell.changed({"checkpointing": "none"})
    shape = {"route": route, "layers": max(block for block, _ in route) + 1 + unused}
    with mock.patch.dict(os.environ, SHAPE=json.dumps(shape)):
        attempt = prover.attempt(cell, FIXES, functools.partial(use_buckets_of, bucket_bytes))
    assert attempt.verdict is Verdict.MATCH, attempt.reason
