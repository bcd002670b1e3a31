"""Whether a stack, a framework and a workload can express a cell. Each answer is a reason, or the empty string."""

from __future__ import annotations

from ..core.axes import spell
from ..core.cell import (
    AXES,
    Cell,
    Checkpointing,
    CommHook,
    Compile,
    Framework,
    Optimization,
    Precision,
    Strategy,
    Traits,
)
from ..core.outcome import Environment
from .training.drivers import driver, release

_OF_DDP = ("optimizer", "comm_hook", "uneven_inputs", "compile")
_OF_SHARDING = ("sharded_units", "reduce_scatter_unused_params")


def packages(cell: Cell) -> list[str]:
    """What the cell needs installed besides torch."""
    for_the_model = ["transformers"] if cell.workload == "bert" else []
    return list(dict.fromkeys([*for_the_model, *driver(cell.framework).PACKAGES]))


def missing_package(cell: Cell, environment: Environment) -> str | None:
    for package in packages(cell):
        stand_in = environment.pytorch_lightning if package == "lightning" else None
        if not (environment.version(package) or stand_in):
            return package
    return None


def stack_lacks(cell: Cell, environment: Environment) -> str:
    if release(environment.torch) < (1, 11):
        return f"the matrix needs torch 1.11 or later, and this is {environment.torch}"
    if cell.precision is Precision.FP16 and not environment.on_gpu and release(environment.torch) < (2, 3):
        return f"a gradient scaler on CPU needs torch 2.3 or later, and this is {environment.torch}"
    if package := missing_package(cell, environment):
        return f"{package} is not installed (pip install {package})"
    for name, axis in AXES.items():
        value = getattr(cell, name)
        if release(environment.torch) < axis.needs(value):
            needed = ".".join(map(str, axis.needs(value)))
            return f"{name}={spell(value)} needs torch {needed} or later, and this is {environment.torch}"
    if cell.strategy is not Strategy.DDP and not environment.on_gpu and release(environment.torch) < (2, 8):
        return f"strategy={cell.strategy} on CPU needs torch 2.8 or later, and this is {environment.torch}"
    return contradiction(cell) or _driver_lacks(cell) or driver(cell.framework).unsupported(cell, environment)


def foreign_to(strategy: Strategy) -> list[str]:
    """The axes that mean nothing under a strategy."""
    if strategy is Strategy.DDP:
        return list(_OF_SHARDING)
    return [name for name, axis in AXES.items() if axis.ddp_options or name in _OF_DDP]


def contradiction(cell: Cell) -> str:
    """Settings that exclude each other on any stack."""
    sharded = cell.strategy is not Strategy.DDP
    for name in foreign_to(cell.strategy):
        if getattr(cell, name) != AXES[name].default:
            other = "DDP" if sharded else "fsdp2 and hsdp"
            return f"{name} is a setting of {other}, and the strategy is {cell.strategy}"
    if cell.strategy is Strategy.HSDP and (cell.world_size < 4 or cell.world_size % 2):
        return "hsdp needs world_size=4 or a larger even number, for replicas of two shards each"
    if cell.world_size == 1 and (cell.joins or sharded):
        return "one rank has nothing to join or to shard"
    if cell.compile is not Compile.NONE and cell.checkpointing is Checkpointing.REENTRANT:
        return "torch.compile makes every checkpoint a non-reentrant one"
    return ""


def _driver_lacks(cell: Cell) -> str:
    """A driver that has never heard of an axis must not run its cells."""
    known = ("framework", *driver(cell.framework).EXPRESSES)
    for name, axis in AXES.items():
        value = getattr(cell, name)
        if value != axis.default and name not in known and not axis.ddp_options:
            return f"the {cell.framework} driver cannot express {name}={spell(value)}"
    return ""


def workload_lacks(cell: Cell, traits: Traits, environment: Environment) -> str:
    if traits.sparse and (environment.on_gpu or cell.strategy is not Strategy.DDP):
        return "only DDP on gloo can reduce a sparse gradient"
    if traits.sparse and cell.comm_hook is CommHook.FP16_COMPRESS:
        return "gloo cannot reduce a sparse gradient in fp16"
    if traits.sparse and cell.framework is Framework.HF_TRAINER:
        return "the HF Trainer takes the norm of every gradient, which torch cannot do for a sparse one"
    if traits.backwards > 1 and cell.optimization is Optimization.AUTOMATIC:
        return f"{cell.workload} runs {traits.backwards} backwards a step, which needs manual optimization"
    if cell.checkpointing is not Checkpointing.NONE and not traits.can_checkpoint:
        return f"the model of {cell.workload} has no gradient_checkpointing_enable(options) method"
    return ""
