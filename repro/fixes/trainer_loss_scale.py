"""Fix for trainer-loss-scale.

The Trainer takes **kwargs in a model's forward to mean that its loss is a sum divided by num_items_in_batch, the count
of labels in all micro-batches of a step. So it adds the micro-batches' losses up. But most heads return a plain mean,
and others add one to the sum, as a router's loss does. Means must be averaged.

With n micro-batches, the model is given count / n, and its loss is divided by n. For a term that uses the count the
two cancel, and any other term is averaged. So there is no need to know which kind a model has.

Upstream: https://github.com/huggingface/transformers/pull/34191 (where the argument came in)
Versions: transformers 5. Tested on 5.27.
"""

from __future__ import annotations

import math
from typing import Any, Callable

import torch

from .shared.count_watch import CountWatch, last_divisor
from .shared.patching import Cure, Patches, apply_and_undo


def _factors(trainer: Any, training: bool) -> tuple[int, int]:
    """The processes and the accumulation steps over which the Trainer adds up losses on the strength of **kwargs."""
    promise, args = getattr(trainer, "loss_is_scaled_for_ga", None), trainer.args
    if promise or trainer.compute_loss_func is not None or not trainer.model_accepts_loss_kwargs:
        return 1, 1
    processes = trainer.accelerator.num_processes // getattr(trainer, "get_tp_size", lambda: 1)()
    replicas = args.n_gpu if args.n_gpu > 1 else processes
    steps = getattr(trainer, "current_gradient_accumulation_steps", args.gradient_accumulation_steps)
    return replicas if args.average_tokens_across_devices else 1, steps if training and promise is None else 1


def _compute_loss(
    original: Callable[..., Any],
    trainer: Any,
    model: Any,
    inputs: Any,
    return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:
    n = math.prod(_factors(trainer, model.training))
    if num_items_in_batch is None or n == 1:
        return original(trainer, model, inputs, return_outputs, num_items_in_batch)
    watch = getattr(num_items_in_batch, "watch", None)
    share = watch.over(watch.count / n) if watch else num_items_in_batch / n
    result = original(trainer, model, inputs, return_outputs, share)
    loss = result[0].div_(n) if return_outputs else result / n  # in place, as the outputs hold the same tensor
    if watch:
        watch.averaged.append(loss.grad_fn)
    return result if return_outputs else loss


def _train(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A subclass's own code may have made up for the factor, or may need what the fix cannot give."""

    def step(training_step: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        replicas, steps = _factors(trainer, training=True)
        promised = getattr(trainer, "loss_is_scaled_for_ga", None) is not None
        if promised or not torch.is_tensor(num_items_in_batch) or replicas * steps == 1:
            return training_step(model, inputs, num_items_in_batch)
        watch = CountWatch(num_items_in_batch)

        def backward(run_backward: Callable[..., Any], loss: Any, **options: Any) -> Any:
            if not watch.used and loss.grad_fn not in watch.averaged:
                divisor, windows = last_divisor(loss), (steps, trainer.args.gradient_accumulation_steps)
                if divisor in {replicas, *windows, *(replicas * each for each in windows)} - {1}:
                    loss.mul_(divisor if watch.averaged else 1)  # or it would be made up for twice
                elif steps > 1:
                    raise average_the_means.refusal(
                        f"the loss of {type(trainer).__name__} ignores num_items_in_batch, and is not divided by the "
                        "accumulation steps. Set trainer.loss_is_scaled_for_ga to False if it is a mean over one "
                        "micro-batch, and to True if it is scaled already."
                    )
            return run_backward(loss, **options)

        with Patches() as patches:
            patches.around(trainer.accelerator, "backward", backward)
            return training_step(model, inputs, watch.over(num_items_in_batch))

    with Patches() as patches:
        if any(
            getattr(own, "__module__", "") != "transformers.trainer"
            for own in (trainer.compute_loss, trainer.training_step)
        ):
            patches.around(trainer, "training_step", step)
        return original(trainer, *args, **kwargs)


@Cure
def average_the_means(patches: Patches) -> None:
    try:
        from transformers import Trainer
    except ImportError as error:
        raise RuntimeError("transformers is not installed. Run without this fix.") from error
    if not hasattr(Trainer, "get_batch_samples"):
        raise RuntimeError("before transformers 4.46 the Trainer has no such factor. Run without this fix.")
    patches.around(Trainer, "compute_loss", _compute_loss)
    patches.around(Trainer, "train", _train)


apply, undo = apply_and_undo("trainer-loss-scale", average_the_means)
