"""The recorder on one process, around the ways in which a framework takes a step."""

import pytest

from repro.core.trace import TraceWriter, read_trace

pytestmark = pytest.mark.launches


def record(folder, train):
    """The steps of ``train(weight, build)``, where ``build`` makes an optimizer of a weight that starts at 1."""
    import torch

    from repro.record.recorder import Recorder

    model = torch.nn.ParameterDict({"weight": torch.nn.Parameter(torch.ones(1))})
    with Recorder(TraceWriter(folder, "rank0")) as recorder:
        recorder.watch(model)
        train(model["weight"], lambda **options: torch.optim.SGD(model.parameters(), lr=0.25, **options))
    return read_trace(folder, "rank0").steps


def values(tensors):
    return tensors["weight"].load().tolist()


def test_a_step_has_the_gradient_that_its_closure_made_and_not_what_nesterov_left(tmp_path):
    def train(weight, build):
        build(momentum=0.5, nesterov=True, foreach=True).step(lambda: (2 * weight).sum().backward())

    [step] = record(tmp_path, train)
    assert (values(step.before), values(step.gradients), values(step.after)) == ([1], [2], [0.25])


def test_a_scalers_steps_are_unscaled_and_the_one_that_it_drops_is_recorded_as_skipped(tmp_path):
    import torch

    def train(weight, build):
        optimizer, scaler = build(), torch.amp.GradScaler("cpu", init_scale=8)
        for factor in (float("inf"), 2):
            optimizer.zero_grad()
            scaler.scale((factor * weight).sum()).backward()
            scaler.step(optimizer)
            scaler.update()

    dropped, taken = record(tmp_path, train)
    assert (dropped.skipped, dropped.loss_scale, values(dropped.after)) == (True, 8, [1])
    assert (taken.skipped, taken.loss_scale, values(taken.gradients)) == (False, 4, [2])


def test_torch_is_as_it_was_afterwards(tmp_path):
    import torch

    patched = (torch.optim.Optimizer, "__init__"), (torch.amp.GradScaler, "step")
    before, during = [getattr(*each) for each in patched], []
    record(tmp_path, lambda weight, build: during.extend(getattr(*each) for each in patched))
    assert set(during).isdisjoint(before)
    assert [getattr(*each) for each in patched] == before
