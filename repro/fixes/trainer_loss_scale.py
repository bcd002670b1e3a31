"""Fix for trainer-loss-scale.

The Trainer takes **kwargs in a model's forward to mean that its loss is divided by num_items_in_batch. It then does
not divide by the accumulation steps, and multiplies by the processes. Most heads ignore the argument and return a
plain mean. This runs the first micro-batch with two counts, and where the loss is the same, tells the Trainer so.

A loss that uses the count, a compute_loss_func and loss_is_scaled_for_ga = True are left alone.
Assumes, and raises otherwise: the first loss is finite and not zero on some rank, and one that ignores the count comes
from the Trainer's own compute_loss. A subclass's may have made up for the factor already.

Upstream: https://github.com/huggingface/transformers/pull/34191 (where the argument came in)
Versions: transformers 5. Tested on 5.27.
Cost: two more forwards, without gradients, before the first step.
Use: call apply() at the top level of the script, before training starts.
"""

from __future__ import annotations

import math
import weakref
from typing import Any, Callable

# The second count is this many times the first, so that even a small term that uses it shows.
_LARGER = 1_000_000
_SAME = 0.02  # a few roundings in bfloat16, for kernels that are not deterministic

_originals: list[Callable[..., Any]] = []
_measured: weakref.WeakSet[Any] = weakref.WeakSet()


def _loss_with(count: Any, trainer: Any, model: Any, inputs: Any) -> float:
    """It leaves the random state and the buffers as they were."""
    import torch

    device = trainer.args.device
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        with trainer.compute_loss_context_manager():
            loss = trainer.compute_loss(model, dict(inputs), num_items_in_batch=count)
        for buffer, kept in buffers:
            buffer.copy_(kept)
    return float(loss.float().mean())


def _ignores_the_count(trainer: Any, model: Any, inputs: Any, count: Any) -> bool:
    """The ranks decide together, since one of them may have no label in its batch."""
    import torch

    model.train()
    one = count * 0 + 1
    few, many = (_loss_with(each, trainer, model, trainer._prepare_inputs(inputs)) for each in (one, one * _LARGER))
    telling = math.isfinite(few) and few != 0
    same = math.isclose(few, many, rel_tol=_SAME)
    votes = torch.tensor([[telling and same, telling and not same]], dtype=torch.int64, device=trainer.args.device)
    ignoring, using = trainer.accelerator.gather(votes).sum(0).tolist()
    if not ignoring and not using:
        raise RuntimeError(
            "trainer-loss-scale: the first loss is zero or not finite on every rank, so it cannot show whether it uses "
            "num_items_in_batch. If it is a plain mean, set model.accepts_loss_kwargs = False and run without this fix."
        )
    return not using


def _refuse_an_own_loss(trainer: Any) -> None:
    if trainer.compute_loss.__module__ != "transformers.trainer":
        raise RuntimeError(
            f"trainer-loss-scale: {type(trainer).__name__}.compute_loss ignores num_items_in_batch, and may scale the "
            "loss in its own way. If it returns a plain mean, set trainer.model_accepts_loss_kwargs = False and run "
            "without this fix."
        )


def _measuring(original: Callable[..., Any]) -> Callable[..., Any]:
    def training_step(trainer: Any, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        promised = trainer.compute_loss_func is not None or getattr(trainer, "loss_is_scaled_for_ga", None)
        trusts = trainer.model_accepts_loss_kwargs and num_items_in_batch is not None
        if trusts and not promised and trainer not in _measured:
            if _ignores_the_count(trainer, model, inputs, num_items_in_batch):
                _refuse_an_own_loss(trainer)
                trainer.model_accepts_loss_kwargs = False
            _measured.add(trainer)
        # The first step's count was taken before the measurement.
        counts = trainer.model_accepts_loss_kwargs or promised
        return original(trainer, model, inputs, num_items_in_batch if counts else None)

    return training_step


def apply() -> None:
    try:
        from transformers import Trainer
    except ImportError as error:
        raise RuntimeError("transformers is not installed. Run without this fix.") from error
    if not hasattr(Trainer, "get_batch_samples"):
        raise RuntimeError("before transformers 4.46 the Trainer has no such factor. Run without this fix.")
    if not _originals:
        _originals.append(Trainer.training_step)
        Trainer.training_step = _measuring(Trainer.training_step)


def undo() -> None:
    if _originals:
        from transformers import Trainer

        Trainer.training_step = _originals.pop()
