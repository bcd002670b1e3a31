"""The features that a framework leaves to torch, switched on as torch's docs teach."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import TYPE_CHECKING, Any, ContextManager, Iterator

from ....core.cell import Cell, CommHook, Compile, Optimizer, Precision, ShardedUnits, Strategy, UnevenInputs
from ....core.resume_axes import Loader, Saving

if TYPE_CHECKING:
    from ..workload import Workload

# It traces and splits the graph, and derives the backward, as Inductor would. It only leaves out the kernels.
_COMPILE_BACKEND = "aot_eager"
_SHARDS_IN_A_REPLICA = 2
# By default it compresses only from the thousandth step. It refuses to start before the second.
POWER_SGD = {"start_powerSGD_iter": 2}


def imports(cell: Cell) -> list[str]:
    """What each rank would otherwise import for itself."""
    modules = []
    if cell.optimizer is Optimizer.ZERO:
        modules.append("torch.distributed.optim")
    if cell.comm_hook is not CommHook.NONE:
        modules.append("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook")
    if cell.is_a_pipeline:
        modules += [f"{__package__}.pipeline", "torch.distributed.fsdp"]
    if cell.saving is Saving.DCP:
        modules.append("torch.distributed.checkpoint.state_dict")
    if cell.loader is Loader.STATEFUL:
        modules.append("torchdata.stateful_dataloader")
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


def add_comm_hook(ddp: Any, cell: Cell) -> Any:
    """Returns its state, if it has any."""
    if cell.comm_hook is CommHook.NONE:
        return None
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    if cell.comm_hook is CommHook.POWER_SGD:
        state = powerSGD_hook.PowerSGDState(ddp.process_group, **POWER_SGD)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return state
    ddp.register_comm_hook(ddp.process_group, getattr(default_hooks, f"{cell.comm_hook}_hook"))
    return None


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


def mesh_of_all_ranks(cell: Cell, device: str) -> Any:
    import torch
    from torch.distributed.device_mesh import init_device_mesh

    kind = torch.device(device).type
    if cell.strategy is Strategy.HSDP:
        shape = cell.world_size // _SHARDS_IN_A_REPLICA, _SHARDS_IN_A_REPLICA
        return init_device_mesh(kind, shape, mesh_dim_names=("replicate", "shard"))
    return init_device_mesh(kind, (cell.world_size,))


def shard(model: Any, cell: Cell, mesh: Any) -> Any:
    import torch
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    options = {"mesh": mesh}
    if cell.precision is Precision.BF16:
        options["mp_policy"] = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for layer in _own_units(model) if cell.sharded_units is ShardedUnits.LAYER else ():
        fully_shard(layer, **options)
    fully_shard(model, **options)
    if cell.reduce_scatter_unused_params:
        model.set_reduce_scatter_unused_params(True)
    return model


def _own_units(model: Any) -> Iterator[Any]:
    """The layers with weights. A tied weight must stay in one unit, so its layers are left to the root."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for layer in list(model.modules()):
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
