"""A job that was right without a fix is right with it: the same gradients, weights and buffers."""

import os
import random
import runpy
from pathlib import Path

import pytest

from repro import fixes

SCENARIO = str(Path(__file__).parents[1] / "workloads" / "healthy_jobs.py")
HERE = [bug for bug in fixes.available() if bug != "bagua-manual-optimization"]  # that strategy is not on this stack
LONG = os.environ.get("DDP_REPRO_SEARCH") == "long"


@pytest.mark.parametrize(
    "bugs",
    [
        *(pytest.param([bug], id=bug) for bug in HERE),
        pytest.param(HERE, id="all"),
        pytest.param(HERE[::-1], id="reversed"),
    ],
)
def test_healthy_jobs_end_as_they_do_with_no_fix(launcher, has_torchscript, bugs):
    jobs = 400 if LONG else 4 if len(bugs) == 1 else 16  # in CI, each fix gets other jobs
    seeds = random.Random(None if LONG else " ".join(bugs)).sample(range(1_000_000), jobs)
    launcher.preload(["torch.distributed.optim", "torch.distributed.pipelining", "torch._dynamo"])
    ranks = launcher.run(
        lambda: runpy.run_path(SCENARIO)["harmed"](bugs, seeds, has_torchscript), backend="gloo", timeout=60 + jobs
    )
    assert not ranks.failures, ranks.failures[0].traceback or ranks.failures[0].text
    assert ranks.values() == [jobs] * 2
