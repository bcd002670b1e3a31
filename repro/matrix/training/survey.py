"""Measures a workload's traits on one device, before any cell runs."""

from __future__ import annotations

from collections import Counter

import torch

from ...core.cell import Checkpointing, Traits
from .workload import Workload

SURVEYED_RANKS = 2


def _arrivals(workload: Workload, batches: int) -> list[Counter[str]]:
    """For each backward, how many times each parameter's gradient arrived. DDP's hooks fire as often."""
    found: list[Counter[str]] = []
    hooks = []
    for name, parameter in workload.named_parameters():
        if parameter.requires_grad:
            hooks.append(parameter.register_hook(lambda _, name=name: found[-1].update([name])))
    optimizers = workload.optimizers()
    for index in range(batches):
        for phase in range(workload.phases):
            for only in range(workload.losses_per_phase):
                found.append(Counter())
                with workload.phase(optimizers, phase):
                    workload(index, phase, only)[0].backward()
    for hook in hooks:
        hook.remove()
    optimizers[0].step()  # one that cannot, such as L-BFGS without a closure, is the factory's fault
    return found


def _uses(workload: Workload) -> list[Counter[int]]:
    """For the forward of each phase, how many times a layer with each parameter ran."""
    uses: list[Counter[int]] = []

    def count(layer: torch.nn.Module, _: object) -> None:
        uses[-1].update(map(id, layer.parameters(recurse=False)))

    hooks = []
    for layer in workload.modules():
        if list(layer.parameters(recurse=False)) and not isinstance(layer, torch.jit.ScriptModule):
            hooks.append(layer.register_forward_pre_hook(count))
    for phase in range(workload.phases):
        uses.append(Counter())
        workload(0, phase)
    for hook in hooks:
        hook.remove()
    return uses


def survey(workload: Workload) -> Traits:
    backwards = workload.phases * workload.losses_per_phase
    by_rank: list[set[frozenset[str]]] = [set() for _ in range(SURVEYED_RANKS)]
    for number, arrivals in enumerate(_arrivals(workload, len(workload.batches))):
        by_rank[number // backwards % SURVEYED_RANKS].add(frozenset(arrivals))
    reached = set().union(*by_rank)
    sparse = any(p.grad is not None and p.grad.is_sparse for p in workload.parameters())
    trainable = sum(parameter.requires_grad for parameter in workload.parameters())
    with workload.phase(workload.optimizers(), 0):
        trainable_at_first = sum(parameter.requires_grad for parameter in workload.parameters())
    forwards, twice = _uses(workload), False
    if workload.can_checkpoint:
        workload.checkpoint(Checkpointing.REENTRANT)
        twice = any(count > 1 for arrivals in _arrivals(workload, 1) for count in arrivals.values())
    return Traits(
        backwards=backwards,
        optimizers=workload.phases,
        leaves_parameters_unused=any(len(names) < trainable for names in reached),
        graph_changes=max(map(len, by_rank)) > 1,
        differs_by_rank=by_rank[0] != by_rank[1],
        unfreezes_parameters=trainable_at_first < trainable,
        runs_every_layer=min(map(len, forwards)) == len(list(workload.parameters())),
        sparse=sparse,
        uses_a_parameter_twice=any(max(uses.values(), default=0) > 1 for uses in forwards),
        can_checkpoint=workload.can_checkpoint,
        checkpoints_a_parameter_twice=twice,
        takes_loss_kwargs=workload.accepts_loss_kwargs,
    )
