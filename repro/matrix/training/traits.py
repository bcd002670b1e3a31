"""Measures a workload's traits on one device, before any cell runs."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any, Sequence

import torch

from ...core.cell import Checkpointing
from ...core.traits import Traits
from ...record.leaves import leaves_behind
from .graph_workload import Chain
from .sparse_traits import sparse_traits
from .workload import Workload, parameters_of

MEASURED_RANKS = 2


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


def _ids_behind(tensors: Sequence[Any]) -> set[int]:
    return set(map(id, leaves_behind(tensors, torch.Tensor)))


def _returns_an_unused_output(workload: Workload) -> bool:
    outputs = workload(0)
    return _ids_behind(outputs) > _ids_behind(outputs[: workload.losses_per_phase])


def _ties_weights(workload: Workload) -> bool:
    held = [id(parameter) for layer in workload.modules() for parameter in layer.parameters(recurse=False)]
    return len(held) > len(set(held))


def _weights_take_turns(block: Any, x: Any, ids: Any) -> bool:
    """Whether each of two layers' weights has a part in the other layer's input, as in ``a(b(a(x)))``."""
    calls = []  # for each, the layer's own trainable parameters, and those behind its input

    def note(layer: Any, inputs: Any) -> None:
        calls.append(({id(each) for each in layer.parameters() if each.requires_grad}, _ids_behind(inputs)))

    hooks = [layer.register_forward_pre_hook(note) for layer in block.children()]
    block(x, ids)
    for hook in hooks:
        hook.remove()
    for (own, behind), (others, behind_others) in itertools.combinations(calls, 2):
        if own & behind_others and others & behind and not own & others:
            return True
    return False


def _traits_of_a_block(chain: Chain) -> dict[str, bool]:
    """It leaves the chain with reentrant checkpoints on."""
    block, (x, ids, _) = next(chain.model.children()), chain.batch(0)
    traits = {"calls_a_layer_around_another": _weights_take_turns(block, x, ids)}
    chain.checkpoint(Checkpointing.REENTRANT)
    try:
        torch.autograd.grad(block(x.requires_grad_(), ids).sum(), x)
    except RuntimeError:
        traits["checkpoints_the_way_to_its_input"] = True
    return traits


def _optimizer_state_is_partial(workload: Workload) -> bool:
    """After the backwards so far: whether a step gives a state to some of its trainable parameters, and not to all."""
    optimizer = workload.optimizers()[0]
    optimizer.step()
    return len({bool(optimizer.state.get(each)) for each in parameters_of(optimizer) if each.requires_grad}) > 1


def measure_traits(workload: Workload) -> Traits:
    backwards = workload.phases * workload.losses_per_phase
    by_rank: list[set[frozenset[str]]] = [set() for _ in range(MEASURED_RANKS)]
    every = _arrivals(workload, len(workload.batches))
    for number, arrivals in enumerate(every):
        by_rank[number // backwards % MEASURED_RANKS].add(frozenset(arrivals))
    reached = set().union(*by_rank)
    partial_state = _optimizer_state_is_partial(workload)
    sparse, unused_output = sparse_traits(workload), _returns_an_unused_output(workload)
    trainable = sum(parameter.requires_grad for parameter in workload.parameters())
    with workload.phase(workload.optimizers(), 0):
        trainable_at_first = sum(parameter.requires_grad for parameter in workload.parameters())
    never_reached = []
    for name, parameter in workload.named_parameters():
        if parameter.requires_grad and not any(name in names for names in reached):
            never_reached.append(parameter)
    forwards, twice = _uses(workload), False
    of_a_block = _traits_of_a_block(workload) if isinstance(workload, Chain) else {}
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
        gradients_come_in_order=list(every[0]) == [name for name, _ in workload.named_parameters() if name in every[0]],
        runs_a_layer_in_vain=any(id(parameter) in forwards[0] for parameter in never_reached),
        ties_weights=_ties_weights(workload),
        optimizer_state_is_partial=partial_state,
        returns_an_unused_output=unused_output,
        uses_a_parameter_twice=any(max(uses.values(), default=0) > 1 for uses in forwards),
        can_checkpoint=workload.can_checkpoint,
        checkpoints_a_parameter_twice=twice,
        takes_loss_kwargs=workload.accepts_loss_kwargs,
        **sparse,
        **of_a_block,
    )
