"""Measures a workload's traits on one device, before any cell runs."""

from __future__ import annotations

from collections import Counter

from ..cell import Checkpointing, Traits
from .workload import Workload


def _arrivals(workload: Workload, batches: int) -> list[Counter[str]]:
    """For each backward, how many times each parameter's gradient arrived. DDP's hooks fire as often."""
    found: list[Counter[str]] = []
    hooks = [
        parameter.register_hook(lambda _, name=name: found[-1].update([name]))
        for name, parameter in workload.named_parameters()
        if parameter.requires_grad
    ]
    optimizers = workload.optimizers()
    for index in range(batches):
        for phase in range(workload.phases):
            for only in range(workload.losses_per_phase):
                found.append(Counter())
                with workload.phase(optimizers, phase):
                    workload(index, phase, only)[0].backward()
    for hook in hooks:
        hook.remove()
    return found


def survey(workload: Workload) -> Traits:
    reached = {frozenset(arrivals) for arrivals in _arrivals(workload, len(workload.batches))}
    trainable = sum(parameter.requires_grad for parameter in workload.parameters())
    twice = False
    if workload.can_checkpoint:
        workload.checkpoint(Checkpointing.REENTRANT)
        twice = any(count > 1 for arrivals in _arrivals(workload, 1) for count in arrivals.values())
    return Traits(
        backwards=workload.phases * workload.losses_per_phase,
        leaves_parameters_unused=any(len(names) < trainable for names in reached),
        graph_changes=len(reached) > 1,
        can_checkpoint=workload.can_checkpoint,
        checkpoints_a_parameter_twice=twice,
    )
