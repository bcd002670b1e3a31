"""The features that a framework leaves to torch, switched on as torch's docs teach."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import TYPE_CHECKING, Any, ContextManager, Iterator

from ....core.cell import Cell, CommHook, Compile, Optimizer, Precision, ShardedUnits, Strategy, UnevenInputs

if TYPE_CHECKING:
    from ..workload import Workload

# It traces and splits the graph, and derives the backward, as Inductor would. It only leaves out the kernels.
_COMPILE_BACKEND = "aot_eager"
_SHARDS_IN_A_REPLICA = 2


def imports(cell: Cell) -> list[str]:
    """What each rank would otherwise import for itself."""
    modules = []
    if cell.optimizer is Optimizer.ZERO:
        modules.append("torch.distributed.optim")
    if cell.comm_hook is not CommHook.NONE:
        modules.append("torch.distributed.algorithms.ddp_comm_hooks.default_hooks")
    if cell.strategy is not Strategy.DDP:
        modules += ["torch.distributed.fsdp", "torch.distributed.tensor"]
    if cell.compile is not Compile.NONE:
        modules.append(f"{__package__}.warm_compiler")
    return modules


def optimizers(workload: Workload, cell: Cell) -> list[Any]:
    local = workload.optimizers()
    if cell.optimizer is Optimizer.LOCAL:
        return local
    from torch.distributed.optim import ZeroRedundancyOptimizer

    sharded = []
    for optimizer in local:
        groups = list(map(dict, optimizer.param_groups))
        # AdamW sets the last for itself, and takes no such argument.
        options = {name: groups[0][name] for name in optimizer.defaults if name != "decoupled_weight_decay"}
        parameters = groups if len(groups) > 1 else groups[0]["params"]  # in torch 1.11 it takes no groups
        sharded.append(ZeroRedundancyOptimizer(parameters, type(optimizer), **options))
    return sharded


def add_comm_hook(ddp: Any, cell: Cell) -> None:
    if cell.comm_hook is not CommHook.NONE:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        ddp.register_comm_hook(None, getattr(default_hooks, f"{cell.comm_hook}_hook"))


def compile_losses(workload: Workload, cell: Cell) -> None:
    """Before DDP is built, which reads the mode. Not its forward, which looks up a batch by a number that changes."""
    if cell.compile is not Compile.NONE:
        import torch._dynamo

        torch._dynamo.config.optimize_ddp = cell.compile.value
        workload.losses = torch.compile(workload.losses, backend=_COMPILE_BACKEND)  # type: ignore[method-assign]


def joining(ddp: Any, optimizers: list[Any], cell: Cell) -> ContextManager[Any]:
    if cell.uneven_inputs is UnevenInputs.NONE:
        return contextlib.nullcontext()
    from torch.distributed.algorithms.join import Join

    joinables = [ddp, *optimizers] if cell.optimizer is Optimizer.ZERO else [ddp]
    return Join(joinables, divide_by_initial_world_size=cell.uneven_inputs is UnevenInputs.JOIN)


def shard(workload: Workload, cell: Cell, device: str) -> Any:
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    kind = torch.device(device).type
    if cell.strategy is Strategy.HSDP:
        shape = cell.world_size // _SHARDS_IN_A_REPLICA, _SHARDS_IN_A_REPLICA
        options = {"mesh": init_device_mesh(kind, shape, mesh_dim_names=("replicate", "shard"))}
    else:
        options = {"mesh": init_device_mesh(kind, (cell.world_size,))}
    if cell.precision is Precision.BF16:
        options["mp_policy"] = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for layer in _own_units(workload) if cell.sharded_units is ShardedUnits.LAYER else ():
        fully_shard(layer, **options)
    fully_shard(workload, **options)
    if cell.reduce_scatter_unused_params:
        workload.set_reduce_scatter_unused_params(True)
    return workload


def _own_units(workload: Workload) -> Iterator[Any]:
    """The layers with weights. A tied weight must stay in one unit, so its layers are left to the root."""
    uses = Counter(id(parameter) for _, parameter in workload.named_parameters(remove_duplicate=False))
    for layer in list(workload.modules()):
        counts = [uses[id(parameter)] for parameter in layer.parameters()]
        if counts and max(counts) == 1 and not any(layer.children()):
            yield layer


@contextlib.contextmanager
def no_sync(model: Any, cell: Cell) -> Iterator[None]:
    """HSDP puts off only the all-reduce between its replicas, which keeps its gradients sharded."""
    if cell.strategy is Strategy.DDP:
        with model.no_sync():
            yield
        return
    require = model.set_requires_all_reduce if cell.strategy is Strategy.HSDP else model.set_requires_gradient_sync
    require(False)
    yield
    require(True)
