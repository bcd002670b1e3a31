"""FSDP2 and HSDP: the optimizer holds a shard, and a gathered parameter takes its place in forward and backward.

torch has no public way from the one to the other. The private names here are those of torch 2.4 to 2.16, and a release
without them makes ``check`` inconclusive.
"""

from __future__ import annotations

import sys
from typing import Any, Iterable, NamedTuple

import torch

from .. import private_names
from . import dtensor
from .layout import HeldBack, Layout

_STATES = "torch.distributed._composable_state"


class _Managed(NamedTuple):
    """torch's ``FSDPParamGroup`` and ``FSDPParam``."""

    unit: Any
    parameter: Any


def _units(module: Any) -> list[Any]:
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    units = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return list(filter(None, units))


def settings_of_units(modules: Iterable[Any]) -> list[dict[str, bool]]:
    """For each group of parameters that these modules gather and reduce together, its on/off settings by name."""
    settings = []
    for module in modules:
        for unit in _units(module):
            settings.append({name: value for name, value in vars(unit).items() if isinstance(value, bool)})
    return settings


def in_use() -> bool:
    """Whether ``fully_shard`` has been called."""
    return bool(getattr(sys.modules.get(_STATES), "_module_state_mapping", None))


class Fsdp2:
    def __init__(self) -> None:
        self._managed: dict[int, _Managed] = {}  # by the id of the shard

    def register(self, modules: Iterable[Any]) -> dict[int, Any]:
        shards = {}
        for module in modules:
            for unit in _units(module):
                private_names.read(sys.modules.get(_STATES), "_module_state_mapping")  # or in_use() is wrong
                for managed in unit.fsdp_params:
                    self._managed[id(managed.sharded_param)] = _Managed(unit, managed)
                    home = managed._module_info
                    shards[id(getattr(home.module, home.param_name))] = managed.sharded_param
        return shards

    def manages(self, parameter: Any) -> bool:
        managed = self._managed.get(id(parameter))
        return managed is not None and managed.parameter.sharded_param is parameter

    def layout(self, parameter: Any) -> Layout:
        unit, managed = self._managed[id(parameter)]
        mesh = managed.mesh_info.mesh
        policy = getattr(unit, "mp_policy", None) or managed.mp_policy  # each parameter has its own in torch 2.16
        dtypes = filter(None, (policy.param_dtype, policy.reduce_dtype))
        return Layout(
            readable=not managed.is_dtensor and type(parameter._local_tensor) is torch.Tensor,
            copy=dtensor.ranks_of_one_copy(parameter),
            peers=tuple(mesh.mesh.flatten().tolist()),
            low_precision=any(torch.finfo(dtype).bits < 32 for dtype in dtypes),
            zeros_for_unused=bool(private_names.read(unit, "reduce_scatter_unused_params")),
        )

    def in_forward(self, parameter: Any) -> Any:
        return getattr(self._managed[id(parameter)].parameter, "_unsharded_param", None)

    def held_back(self, parameter: Any) -> HeldBack | None:
        unit, managed = self._managed[id(parameter)]
        gathered = self.in_forward(parameter)
        if managed.unsharded_accumulated_grad is not None or (gathered is not None and gathered.grad is not None):
            return HeldBack.FROM_THE_SYNC
        if unit._partial_reduce_output is not None and parameter.requires_grad:
            return HeldBack.FROM_THE_REPLICAS
        return None
