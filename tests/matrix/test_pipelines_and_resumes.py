"""Faults planted in the ranks of a pipeline and of a resume, and settings that are kept from taking effect."""

import pytest

from repro.core.cell import Cell
from repro.core.outcome import Comparison, Verdict
from repro.core.parity import first_difference

PIPELINE = Cell(framework="torch", pipeline="1f1b")
RESUME = Cell(framework="torch", resume="mid_epoch", shuffle=True)
POWER_SGD = RESUME.changed({"comm_hook": "power_sgd"})


def patch(owner, name, wrapper):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def last_stage_does_not_divide():
    from torch.distributed.pipelining import PipelineStage

    patch(PipelineStage, "scale_grads", lambda scale, stage, factor: stage.is_last or scale(stage, factor))


def lose_the_weights():
    from torch.nn.parallel import DistributedDataParallel

    DistributedDataParallel.load_state_dict = lambda *_: None


def lose_the_momentum():
    import torch

    torch.optim.SGD.load_state_dict = lambda *_: None


def lose_the_place():
    from repro.matrix.training.drivers.epochs import Place

    patch(Place, "load_state_dict", lambda load, place, state: load(place, {**state, "done": 0}))


def change_a_weight_while_saving():
    import torch

    def save(original, state, file):
        original(state, file)
        next(iter(state["model"].values())).mul_(1.01)

    patch(torch, "save", save)


def rebuild_the_buckets_first():
    """What the catalogue advises before the state of PowerSGD is loaded."""
    from torch.nn.parallel import DistributedDataParallel

    def load(original, ddp, state):
        ddp.module.batch, recorded = type(ddp.module).batch.__get__(ddp.module), ddp.module.batch
        ddp(0)[0].backward()
        ddp.zero_grad()
        ddp.module.batch = recorded
        return original(ddp, state)

    patch(DistributedDataParallel, "load_state_dict", load)


@pytest.mark.parametrize(
    ("cell", "plant", "comparison", "step", "resumed"),
    [
        (PIPELINE, last_stage_does_not_divide, Comparison.REPLAY, 1, False),
        (RESUME, lose_the_weights, Comparison.UPDATE, 7, True),
        (RESUME, lose_the_momentum, Comparison.UPDATE, 7, True),
        (RESUME, lose_the_place, Comparison.SAMPLES, 7, True),
        (RESUME, change_a_weight_while_saving, Comparison.UPDATE, 7, False),
        (POWER_SGD, None, Comparison.UNBROKEN, 7, True),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_is_told_at_its_step(prover, cell, plant, comparison, step, resumed):
    attempt = prover.attempt(cell, prepare=plant)
    difference = first_difference(attempt.measures)
    assert (attempt.verdict, difference.comparison, difference.step) == (Verdict.MISMATCH, comparison, step)
    assert attempt.reason.startswith("after the resume") == resumed


def test_power_sgd_resumes_exactly_once_the_buckets_are_rebuilt(prover):
    attempt = prover.attempt(POWER_SGD, prepare=rebuild_the_buckets_first)
    assert (attempt.verdict, attempt.max_error) == (Verdict.MATCH, 0), attempt.reason


def test_a_lost_optimizer_is_not_put_down_to_a_bug_in_the_samples(prover):
    outcome = prover.prove(Cell(resume="mid_epoch"), prepare=lose_the_momentum)
    assert (outcome.prediction.bug, outcome.bug) == ("lightning-resume-restarts-epoch", None)


def run_another_schedule():
    from torch.distributed import pipelining

    pipelining.Schedule1F1B = pipelining.ScheduleGPipe


def never_set_the_epoch():
    from torch.utils.data import DistributedSampler

    DistributedSampler.set_epoch = lambda *_: None


def start_no_workers():
    from torch.utils.data import DataLoader

    patch(DataLoader, "__init__", lambda build, *args, **kwargs: build(*args, **{**kwargs, "num_workers": 0}))


def never_compress():
    from repro.matrix.training.drivers import features

    features.POWER_SGD["start_powerSGD_iter"] = 1000


@pytest.mark.parametrize(
    ("cell", "plant", "reason"),
    [
        (PIPELINE, run_another_schedule, "the pipeline's schedule was ScheduleGPipe, not 1f1b"),
        (RESUME, never_set_the_epoch, "3 epochs had 1 order(s)"),
        (RESUME.changed({"workers": 1}), start_no_workers, "the loader had 0 workers, not 1"),
        (POWER_SGD, never_compress, "PowerSGD compressed no gradient"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_setting_without_effect_proves_nothing(prover, cell, plant, reason):
    attempt = prover.attempt(cell, prepare=plant)
    assert (attempt.verdict, attempt.reason.endswith(reason)) == (Verdict.INCONCLUSIVE, True), attempt.reason
