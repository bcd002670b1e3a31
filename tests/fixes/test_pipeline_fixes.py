"""The fixes for pipelines give one process's gradients where stock torch does not, and leave healthy jobs alone."""

import importlib.metadata
import runpy
from pathlib import Path

import pytest
from packaging.version import Version

JOBS = str(Path(__file__).parents[1] / "workloads" / "pipeline_jobs.py")
LOSES, DIVIDES = "zero-bubble-loses-gradients", "pipeline-divides-again"
ASSERTS, UNSYNCED = "pipeline-ddp-assert", "zero-bubble-ddp-unsynced"
ALL = [LOSES, DIVIDES, ASSERTS, UNSYNCED]
ZERO_BUBBLE = ["InterleavedZeroBubble", "ZBVZeroBubble"]
SPLITTING = [*ZERO_BUBBLE, "DualPipeV"]
WHOLE = ["GPipe", "1F1B", "Interleaved1F1B", "LoopedBFS"]
SEARCH = {"find_unused_parameters": True}


def cases(schedules, *variants, quick=False):
    """Each variant under each schedule. Only the ``quick`` ones run in CI."""
    for schedule in schedules:
        for variant in variants:
            name = "-".join([schedule, *(f"{key}={value}" for key, value in variant.items())])
            yield pytest.param({"schedule": schedule, **variant}, id=name, marks=() if quick else pytest.mark.suites)


@pytest.fixture
def launch(launcher):
    launcher.preload(["torch.distributed.pipelining", "torch._dynamo"])

    def launch(bugs, job, function="train"):
        world_size = 4 if job.get("wrapper") else 2
        return launcher.run(
            lambda: runpy.run_path(JOBS)[function](bugs, job), backend="gloo", world_size=world_size, timeout=60
        )

    return launch


def worst_error(ranks):
    assert not ranks.failures, ranks.failures[0].traceback or ranks.failures[0].text
    return max(ranks.values())


def assert_cures(launch, bug, job, error=None):
    """With the other fixes alone, the job is wrong or raises ``error``."""
    broken = launch([other for other in ALL if other != bug], job)
    if error and broken.failures:
        assert error in broken.failures[0].traceback
    else:
        assert worst_error(broken) > 0.2
    needed = {bug}
    if job.get("wrapper") == "ddp":
        needed |= {ASSERTS, UNSYNCED} if job["schedule"] in SPLITTING else {ASSERTS}
    if job.get("wrapper") == "fsdp2" and job["schedule"] in SPLITTING:
        needed.add(LOSES)
    assert worst_error(launch(sorted(needed), job)) < (0.1 if job.get("bf16") else 1e-5)


@pytest.mark.parametrize(
    "job",
    [
        *cases(["ZBVZeroBubble"], {}, quick=True),
        *cases(["InterleavedZeroBubble", "DualPipeV"], {}),
        *cases(
            ZERO_BUBBLE,
            {"bf16": "bfloat16"},
            {"bf16": "float32"},
            {"frozen": "before"},
            {"checkpointed": True},
            {"checkpointed": True, "frozen": "before", "bf16": "float32", "micro_batches": 6},
        ),
    ],
)
def test_nested_units_get_their_gradients_under_zero_bubble(launch, job):
    assert_cures(launch, LOSES, {**job, "wrapper": "fsdp2"}, error="KeyError")


@pytest.mark.parametrize(
    "job",
    [
        *cases(["ZBVZeroBubble"], {"calls": 2, "tied": True}, quick=True),
        *cases(WHOLE + SPLITTING, {"calls": 3}, {"calls": 2, "wrapper": "ddp"}, {"calls": 2, "wrapper": "fsdp2"}),
        *cases(["Interleaved1F1B", "LoopedBFS", *SPLITTING], {"tied": True}, {"tied": True, "wrapper": "ddp"}),
        *cases(
            ["GPipe"],
            {"calls": 2, "micro_batches": 3, "set_to_none": False},
            {"calls": 2, "wrapper": "ddp", "options": {"gradient_as_bucket_view": True}, "set_to_none": False},
            {"calls": 2, "wrapper": "fsdp2", "between_calls": "unshard"},
        ),
        *cases(["1F1B"], {"between_calls": "eval"}),
        *cases(["Interleaved1F1B"], {"calls": 2, "between_calls": "eval"}),
    ],
)
def test_each_gradient_is_divided_once(launch, job):
    assert_cures(launch, DIVIDES, job)


@pytest.mark.skipif(Version(importlib.metadata.version("torch")) < Version("2.16"), reason="no finalize_gradients")
@pytest.mark.parametrize("job", list(cases(["1F1B", "Interleaved1F1B"], {"calls": 3, "between_calls": "defer"})))
def test_a_sum_that_a_step_leaves_undivided_is_not_multiplied(launch, job):
    assert_cures(launch, DIVIDES, {**job, "wrapper": "fsdp2"})


@pytest.mark.parametrize(
    "job",
    [
        *cases(["GPipe"], {}, quick=True),
        *cases(["Interleaved1F1B", "LoopedBFS", *SPLITTING], {}),
        *cases(["1F1B"], {"micro_batches": 2}),  # with more, a forward follows the first backward and hides the fault
        *cases(["GPipe"], {"comm_hook": True}, {"batch_norm": True}, {"options": {"gradient_as_bucket_view": True}}),
    ],
)
def test_ddp_stages_get_past_their_first_step(launch, job):
    assert_cures(launch, ASSERTS, {**job, "wrapper": "ddp"}, error="INTERNAL ASSERT")


@pytest.mark.suites
def test_a_static_graph_needs_the_fix_for_a_first_backward_under_no_sync_too(launch):
    job = {"schedule": "1F1B", "wrapper": "ddp", "options": {"static_graph": True}}
    assert worst_error(launch([], job)) > 0.2
    assert "expect_autograd_hooks_" in launch([ASSERTS], job).failures[0].traceback
    assert worst_error(launch([ASSERTS, "static-graph-accumulation"], job)) < 1e-5


@pytest.mark.parametrize(
    "job",
    [
        *cases(["InterleavedZeroBubble"], {}, quick=True),
        *cases(["ZBVZeroBubble", "DualPipeV"], {}),
        *cases(
            ZERO_BUBBLE,
            {"options": {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-5}, "set_to_none": False},
            {"comm_hook": True, "frozen": "before", "checkpointed": True},
            {"options": SEARCH, "spare": "never"},
            {"options": SEARCH, "spare": "on_replica_0"},
        ),
    ],
)
def test_ddp_stages_are_synced_under_zero_bubble(launch, job):
    assert_cures(launch, UNSYNCED, {**job, "wrapper": "ddp"})


@pytest.mark.suites
@pytest.mark.parametrize(
    ("bug", "job", "advice"),
    [
        (LOSES, {"wrapper": "fsdp2_layers"}, "Call fully_shard on the stage's own module"),
        (UNSYNCED, {"wrapper": "ddp", "spare": "never"}, "Set find_unused_parameters=True"),
        (UNSYNCED, {"wrapper": "ddp", "frozen": "after", "options": SEARCH}, "Freeze it before"),
    ],
)
def test_what_a_fix_cannot_cure_is_stopped(launch, bug, job, advice):
    error = launch(ALL, {"schedule": "ZBVZeroBubble", **job}).failures[0].text
    assert (bug in error, advice in error) == (True, True), error


@pytest.mark.parametrize(
    "job",
    [
        *cases(WHOLE + SPLITTING, {"micro_batches": 6}),
        *cases(["1F1B", "ZBVZeroBubble"], {"calls": 2, "scaling": "loss"}, {"calls": 2, "scaling": "overridden"}),
        *cases(["1F1B", "Interleaved1F1B"], {"wrapper": "fsdp2"}),
        *cases(["1F1B"], {"wrapper": "ddp", "batch_norm": True}),
        *cases(ZERO_BUBBLE, {"wrapper": "fsdp2", "options": {"reshard_after_forward": False}}),
        *cases(
            ["GPipe"],
            {"wrapper": "ddp", "micro_batches": 1, "batch_norm": True},
            {"wrapper": "ddp", "options": SEARCH, "batch_norm": True},
        ),
    ],
)
def test_a_healthy_pipeline_ends_as_it_does_with_no_fix(launch, job):
    assert worst_error(launch(ALL, job, "train_without_and_with")) < 1e-5
