"""The lines that make a module data-parallel: DDP with its hook, or FSDP2."""

from __future__ import annotations

from ...core.cell import Cell, CommHook, Precision, ShardedUnits
from ..training.drivers.features import POWER_SGD
from .models import recipe_of
from .source import Source, call, keywords

_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"


def ddp(cell: Cell, module: str, *arguments: str) -> str:
    return call("nn.parallel.DistributedDataParallel", module, *arguments, *keywords(cell.ddp_options()))


def add_comm_hook(source: Source, cell: Cell, wrapper: str, group: str = "None") -> None:
    """The state of PowerSGD is left in ``hook``."""
    if cell.comm_hook is CommHook.POWER_SGD:
        source.needs(f"from {_HOOKS}.powerSGD_hook import PowerSGDState, powerSGD_hook")
        source.write("hook = " + call("PowerSGDState", group, *keywords(POWER_SGD)))
        source.write(f"{wrapper}.register_comm_hook(hook, powerSGD_hook)")
    elif cell.comm_hook is not CommHook.NONE:
        source.needs(f"from {_HOOKS}.default_hooks import {cell.comm_hook}_hook")
        source.write(f"{wrapper}.register_comm_hook({group}, {cell.comm_hook}_hook)")


def shard(source: Source, cell: Cell, module: str, mesh: str) -> None:
    in_bf16 = cell.precision is Precision.BF16
    source.needs(f"from torch.distributed.fsdp import {'MixedPrecisionPolicy, ' * in_bf16}fully_shard")
    options = f"mesh={mesh}" + ", mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)" * in_bf16
    if cell.sharded_units is ShardedUnits.LAYER:
        own = 'hasattr(layer, "weight")'
        if recipe_of(cell).ties_weights:  # a tied weight must stay in one unit
            source.write(f"weights = [id(weight) for _, weight in {module}.named_parameters(remove_duplicate=False)]")
            own = 'weights.count(id(getattr(layer, "weight", None))) == 1'
        with source.block(f"for layer in [layer for layer in {module}.modules() if {own}]"):
            source.write(call("fully_shard", "layer", options))
    source.write(call("fully_shard", module, options))
    if cell.reduce_scatter_unused_params:
        source.write(f"{module}.set_reduce_scatter_unused_params(True)")
