"""Reads how the framework that is running a backward treats the loss."""

from __future__ import annotations

import sys

from ...core.events.backward import TrainerSeen
from . import places


def promised_divisor() -> int:
    """What Lightning or accelerate was told to divide the loss by, whether or not this backward went through it."""
    for frame in places.frames():
        if str(frame.f_globals.get("__name__")).endswith(".loops.optimization.automatic"):
            trainer = getattr(places.first_argument(frame), "trainer", None)
            if trainer:
                return int(trainer.accumulate_grad_batches)
    state = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    settings = getattr(state, "_shared_state", {})  # calling the class would set it up
    return int(settings.get("plugin_kwargs", {}).get("num_steps", 1))


def running_trainer() -> TrainerSeen | None:
    for frame in places.frames():
        if frame.f_code.co_name == "training_step" and frame.f_globals.get("__name__") == "transformers.trainer":
            trainer, count = places.first_argument(frame), frame.f_locals.get("num_items_in_batch")
            overridden = getattr(trainer.compute_loss, "__module__", None) != "transformers.trainer"
            return TrainerSeen(
                own_loss=overridden or getattr(trainer, "compute_loss_func", None) is not None,
                counts=count is not None,
                averages_tokens=bool(getattr(trainer.args, "average_tokens_across_devices", False)),
                divides=getattr(trainer, "loss_is_scaled_for_ga", None) is False,
            )
    return None
