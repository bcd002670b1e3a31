"""Causes in pipelines, ZeRO and a checkpoint's load: each is named, and the nearest evidence keeps its general name."""

import dataclasses

import pytest
from staging import MEAN, ONES, OWN, WRAP, backward, raised, run, step, w, waiting_in

from repro.check.causes import sharding
from repro.check.judge import judge
from repro.core.events.backward import Caller, Expecting, WrapperState
from repro.core.events.process import Frame, Place
from repro.core.events.sharding import Exchanged, StandsFor
from repro.launch.supervisor import Stop


def bugs(job):
    return [found.id for found in judge(job).findings]


def unsynced_stages(**changes):
    """Ranks 0 and 1 are one pipeline, and 2 and 3 the other."""

    def stage(rank):
        weights, own = OWN[rank % 2], (1.0, rank, rank**2)
        wrap = dataclasses.replace(WRAP, peers=(rank % 2, rank % 2 + 2))
        ran = dataclasses.replace(backward(rank, own, after=own), **changes)
        return [wrap, Exchanged("send", peer=rank ^ 1), ran, step(own, weights, after=own)]

    job = run(stage, ends=({"finished": True},) * 4, wrap=None).job
    return dataclasses.replace(job, ranks=tuple(dataclasses.replace(rank, world=4) for rank in job.ranks))


@pytest.mark.parametrize(
    ("changes", "bug"),
    [
        ({"own": {}}, "zero-bubble-ddp-unsynced"),
        ({"wrappers": {1: WrapperState(Expecting.SPENT)}}, "pipeline-replicate-unsynced"),
        ({"wrappers": {1: WrapperState(Expecting.SPENT, forward="train.py:forward")}}, "second-backward-unsynced"),
    ],
)
def test_stages_that_are_not_synced_are_told_apart(changes, bug):
    assert bugs(unsynced_stages(**changes))[0] == bug


@pytest.mark.parametrize(("early", "bug"), [(0.25, "pipeline-divides-again"), (0.1, "gradient-is-not-the-mean")])
def test_only_the_count_of_micro_batches_is_put_down_to_the_schedule(early, bug):
    def stage(rank):
        parts = [tuple(float((1 + rank) * (place == batch)) for place in range(5)) for batch in range(4)]
        total = tuple((1 + rank) * factor for factor in (early, early, 0.5, 0.5, 0.0))
        held = w((1.0, 1.0, 1.0, 1.0, rank))
        backwards = [
            dataclasses.replace(backward(rank, own, batch=batch), after=held, carried=held if batch else {})
            for batch, own in enumerate(parts)
        ]
        weights = (*OWN[rank], 1.0, 1.0)
        return [Exchanged("send", peer=1 - rank), backwards, step(total, weights, weights)]

    assert bugs(run(stage, wrap=None).job)[0] == bug


@pytest.mark.parametrize(
    ("pieces", "callers", "named"),
    [((), (Caller.OTHER_FRAMEWORK,), True), (("flat",), (Caller.OTHER_FRAMEWORK,), False), ((), (), False)],
)
def test_a_layer_of_one_rank_is_put_down_to_zero_and_not_to_fsdp1_or_the_scripts_own_shards(pieces, callers, named):
    def script(rank):
        ran = dataclasses.replace(backward(rank, callers=callers), own={} if rank else w(OWN[0]))
        return [StandsFor("w", pieces), ran, step()]

    evidence = run(script, wrap=None)
    cause = sharding.layers_mixed_up_by_zero(evidence, evidence.steps[0])
    assert (cause and cause.bug.id) == ("deepspeed-rank-branch" if named else None)


@pytest.mark.parametrize(
    ("function", "bug"), [("set_state_dict", "broadcast-load-hangs"), ("set_model_state_dict", "collective-mismatch")]
)
def test_rank_0_alone_in_a_load_is_put_down_to_set_state_dict_only(function, bug):
    file, waiting = "/site-packages/torch/distributed/checkpoint/state_dict.py", waiting_in("broadcast")
    frames = Frame(file, 1, function), Frame(file, 2, "_load_model_state_dict"), *waiting["place"].frames
    ends = {**waiting, "place": Place(frames, "train.py:load")}, waiting_in("barrier")
    assert bugs(run(ends=ends, stop=Stop.STALLED).job) == [bug]


def test_a_gradient_that_was_there_before_any_backward_is_not_taken_for_the_last_steps():
    def script(first):
        return lambda rank: [backward(rank, carried=first), step(), backward(rank, carried=w(MEAN)), step()]

    assert "gradients-not-zeroed" in bugs(run(script({})).job)
    assert "gradients-not-zeroed" not in bugs(run(script(w(ONES))).job)


def test_an_error_is_named_by_the_one_that_it_was_raised_from():
    failed = raised("[Stage 0] failed to run forward")
    failed["error"] = dataclasses.replace(failed["error"], causes="RuntimeError: 'weight' must be 2-D")
    failed["error"] = dataclasses.replace(failed["error"], place=Place((Frame("/torch/fsdp/api.py", 1, "forward"),)))
    assert bugs(run(ends=(failed, failed)).job)[0] == "sharded-weight-used"
