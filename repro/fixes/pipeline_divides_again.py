"""Fix for pipeline-divides-again.

A stage sums its micro-batches into ``.grad``, and then divides all of ``.grad`` by their number. That includes what an
earlier ``step()`` left there, or another stage that shares the weight. So a step first multiplies what it finds by that
number, and divides each gradient once, when all stages of the rank are done. ``eval()`` divides nothing.

Upstream: torchtitan#1733, which torchtitan cured for itself with ``scale_grads=False``.
Versions: tested on torch 2.13 and 2.16.
"""

from __future__ import annotations

from typing import Any, Callable

from .shared.patching import Cure, Patches, apply_and_undo
from .shared.pipelines import pipeline_class


def _note_what_to_divide(original: Callable[..., None], stage: Any, *args: Any, **kwargs: Any) -> None:
    if getattr(stage, "_ddp_repro_in_step", False):
        stage._ddp_repro_divided = list(stage.submod.parameters())
    else:
        original(stage, *args, **kwargs)


def _divided_gradients(stages: list[Any]) -> list[Any]:
    """Each once, by the stages' notes: gathering hides FSDP2's shards, and a step may leave its sum undivided."""
    gradients = {}
    for stage in stages:
        for parameter in getattr(stage, "_ddp_repro_divided", stage.submod.parameters()):
            if parameter.grad is not None:
                gradients[id(parameter)] = parameter.grad
    return list(gradients.values())


def _step_and_divide(original: Callable[..., Any], schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A schedule has no public names for its micro-batches, its stages, or whether this is eval().
    count, stages = schedule._n_microbatches, getattr(schedule, "_stages", None) or [schedule._stage]
    with Patches() as patches:
        if not (schedule.scale_grads and schedule._has_backward):
            patches.replace(schedule, "scale_grads", False)
            return original(schedule, *args, **kwargs)
        for gradient in _divided_gradients(stages):
            gradient.mul_(count)
        for stage in stages:
            stage._ddp_repro_divided = []
            patches.replace(stage, "_ddp_repro_in_step", True)
        output = original(schedule, *args, **kwargs)
    for gradient in _divided_gradients(stages):
        gradient.div_(count)
    return output


@Cure
def divide_each_gradient_once(patches: Patches) -> None:
    stage = pipeline_class("stage", "_PipelineStageBase", "scale_grads")  # the private base of every kind of stage
    patches.around(stage, "scale_grads", _note_what_to_divide)
    for name in ("PipelineScheduleSingle", "PipelineScheduleMulti"):
        patches.around(pipeline_class("schedules", name, "step"), "step", _step_and_divide)


apply, undo = apply_and_undo("pipeline-divides-again", divide_each_gradient_once)
