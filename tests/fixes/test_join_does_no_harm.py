"""A random job under Join that is right without a fix has the same gradients and weights with each, and with all."""

import gc
import os
import runpy
from pathlib import Path

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from repro import fixes

SCENARIO = str(Path(__file__).parents[1] / "workloads" / "join_in_company.py")
JOIN_FIXES = tuple(bug for bug in fixes.available() if bug.startswith("join-"))
ONE_FOR_EACH_FILE = tuple({fixes.source(bug): bug for bug in JOIN_FIXES}.values())
LONG = os.environ.get("DDP_REPRO_SEARCH") == "long"
EXAMPLES = 20
ROUNDING = 1e-9  # the model is in float64, and Adam magnifies the rounding of small gradients


# The first value of each is the plain one, to which a failure shrinks.
HARMLESS = {
    "zero_grad": st.sampled_from(["before", "between", "after"]),
    "to_none": st.booleans(),
    "branch": st.sampled_from([False, "odd", True]),
    "schedule": st.sampled_from([None, "per_epoch", "own_plateau", "table"]),
    "clip": st.booleans(),
    "late": st.sampled_from([False, True, "after a forward"]),
    "ddp": st.sampled_from([{}, {"gradient_as_bucket_view": True}, {"bucket_cap_mb": 1e-6}]),
}
# Each comes close to a bug's trigger. A job has one, as with several it would seldom be healthy.
NEAR_A_BUG = [
    {},
    {"window": 2, "no_sync": True},
    {"window": 3, "no_sync": True, "by_all": False},
    {"window": 2, "by_all": False},
    {"hook": "allreduce"},
    {"hook": "summing", "by_all": False},
    {"branch": "late"},
    {"optimizer": "adam", "schedule": "lambda", "scaler": True, "then": []},
    {"zero": True, "window": 2},
]


@st.composite
def jobs(draw):
    ranks = draw(st.sampled_from([2, 2, 3]))
    inputs, then = (draw(st.permutations([1, 2, 4, 0, 3]))[:ranks] for _ in range(2))
    job = {"inputs": inputs, "then": [then], **draw(st.fixed_dictionaries(HARMLESS))}
    job.update(draw(st.sampled_from(NEAR_A_BUG)))
    if job.get("zero"):  # with uneven inputs, it hangs without its fix
        job.update(inputs=[max(inputs)] * ranks, then=[])
    return job


def harm_done(job):
    """The fixes that change this job, or None if it is not healthy."""
    import torch.distributed as dist

    gc.freeze()  # join-optimizer-state would walk through all of torch after each epoch
    scenario = runpy.run_path(SCENARIO)
    train, gap = scenario["on_the_ranks"], scenario["gap"]
    job, errors = {**job, "leftovers": True}, [None] * dist.get_world_size()
    unfixed, alone = train((), job), scenario["on_one_device"](job)
    # Gradients that an epoch leaves behind may be wrong and never be used. Where they are right, they must stay so.
    for moment in list(unfixed):
        if "leftovers" in moment and gap({moment: unfixed[moment]}, alone) > ROUNDING:
            del unfixed[moment]
    dist.all_gather_object(errors, gap(unfixed, alone))
    if max(errors) > ROUNDING:
        return None
    choices = [*([bug] for bug in ONE_FOR_EACH_FILE), JOIN_FIXES]
    return [bugs for bugs in choices if gap(unfixed, train(bugs, job)) > ROUNDING]


def test_a_healthy_job_is_the_same_with_the_fixes(launcher):
    launcher.preload(["torch.distributed.optim", "torch._dynamo"])
    joined_and_healthy = []

    @settings(
        max_examples=20 * EXAMPLES if LONG else EXAMPLES,
        derandomize=not LONG,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(job=jobs())
    @example({"inputs": [4, 2], "then": [[0, 2]], "to_none": False, "branch": "late"})  # where two faults cancel
    def search(job):
        ranks = launcher.run(lambda: harm_done(job), world_size=len(job["inputs"]), backend="gloo", timeout=60)
        assert not ranks.failures, ranks.failures[0].traceback or ranks.failures[0].text
        assert not any(ranks.values())
        uneven = any(len(set(inputs)) > 1 for inputs in (job["inputs"], *job["then"]))
        joined_and_healthy.append(uneven and ranks.values()[0] is not None)

    search()
    # About half of them are. With far fewer, this test would pass without having tried the fixes.
    assert sum(joined_and_healthy) >= len(joined_and_healthy) / 4
