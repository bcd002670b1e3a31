"""That a rehearsal really differs from a plain run on CPU. ``nox -s gpu_rehearsal`` then runs the product in one."""

import threading

import pytest

from repro.core.cell import Cell


def threads_and_gradient():
    import torch

    weight, threads = torch.ones(2, requires_grad=True), []
    weight.register_hook(lambda _: threads.append(threading.get_ident()))
    (3 * weight).sum().backward()
    (again,) = torch.autograd.grad((5 * weight).sum(), weight)
    return [thread != threading.get_ident() for thread in threads], weight.grad.tolist(), again.tolist()


@pytest.mark.parametrize(("rehearsal", "elsewhere"), [("0", False), ("1", True)])
def test_backward_runs_on_another_thread_with_the_same_result(spawn, monkeypatch, rehearsal, elsewhere):
    monkeypatch.setenv("DDP_REPRO_REHEARSAL", rehearsal)
    assert spawn(threads_and_gradient, world_size=1, backend="gloo") == [([elsewhere] * 2, [3, 3], [5, 5])]


def error_of_a_hook():
    import torch

    doubled = 2 * torch.ones(2, requires_grad=True)
    doubled.register_hook(lambda _: 1 / 0)
    with pytest.raises((ZeroDivisionError, SystemError)) as raised:
        doubled.sum().backward()
    return raised.type


def test_the_error_of_a_hook_comes_back_from_the_other_thread(spawn, monkeypatch):
    monkeypatch.setenv("DDP_REPRO_REHEARSAL", "1")
    assert spawn(error_of_a_hook, world_size=1, backend="gloo") == [ZeroDivisionError]


@pytest.mark.parametrize("framework", ["accelerate", "hf_trainer"])
def test_fp16_has_a_scaler_and_the_result_says_rehearsal(prover, launcher, monkeypatch, framework):
    if launcher.environment.on_gpu:
        pytest.skip("a GPU needs no rehearsal")
    monkeypatch.setenv("DDP_REPRO_REHEARSAL", "1")
    outcome = prover.prove(Cell(framework=framework, precision="16-mixed"))
    assert (outcome.attempt.verdict, outcome.backend, outcome.device) == ("match", "gloo", "rehearsal on CPU")
    assert (outcome.attempt.evidence["dtypes"], outcome.attempt.evidence["loss_scale"]) == (["float16"], 1024)


def attention_kernels_and_luck():
    from unittest import mock

    import torch

    from repro.matrix.training.determinism import make_repeatable, random_state

    make_repeatable("cuda:0")
    kernels = [getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in ("flash", "mem_efficient", "cudnn")]
    with mock.patch("torch.cuda.get_rng_state", side_effect=[torch.zeros(2), torch.ones(2)]):
        return kernels, torch.backends.cuda.math_sdp_enabled(), random_state("cuda:0") == random_state("cuda:0")


def test_on_a_gpu_attention_is_repeatable_and_its_random_numbers_are_noticed(spawn):
    assert spawn(attention_kernels_and_luck, world_size=1, backend="gloo") == [([False] * 3, True, False)]


def train_as_on_one_gpu():
    """accelerate takes the way that it takes on GPUs, where DDP refuses a device that the model is not on."""
    import torch
    from accelerate import Accelerator

    from repro.reproductions import trainer_loss_scale

    Accelerator.multi_device = True
    model = trainer_loss_scale.build(None)
    before = model.classifier.weight.clone()
    trainer_loss_scale.train(model, "report", torch.distributed.get_rank(), "cpu")
    return not torch.equal(before, model.classifier.weight)


def test_the_trainers_reproduction_does_not_take_its_rank_for_its_gpu(launcher):
    launcher.preload(["transformers.trainer"])
    assert launcher.run(train_as_on_one_gpu, backend="gloo").values() == [True, True]
