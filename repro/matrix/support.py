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
    Optimizer,
    Precision,
    Strategy,
)
from ..core.graph import GRAPH
from ..core.outcome import Environment
from ..core.pipeline_axis import RANKS_OF_A_PIPELINE, Pipeline
from ..core.resume_axes import Loader, Saving
from ..core.traits import Traits
from .training.drivers import driver, release
from .training.graph_source import AS_GRAPHS, graph_of

_OF_DDP = ("optimizer", "comm_hook", "uneven_inputs", "compile")
_OF_SHARDING = ("sharded_units", "reduce_scatter_unused_params")
_OF_A_RESUME = ("saving", "loader", "shuffle", "workers")
_NOT_IN_A_PIPELINE = (
    "optimization",
    "optimizer",
    "uneven_inputs",
    "compile",
    "skip_all_reduce_unused_params",
    "resume",
)


def packages(cell: Cell) -> list[str]:
    """What the cell needs installed besides torch."""
    for_the_model = ["transformers"] if cell.workload == "bert" else []
    for_the_data = ["torchdata"] if cell.loader is Loader.STATEFUL else []
    return list(dict.fromkeys([*for_the_model, *driver(cell.framework).PACKAGES, *for_the_data]))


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
    if cell.loader is Loader.STATEFUL and release(environment.torchdata or "") < (0, 10):
        return f"loader=stateful needs torchdata 0.10 or later, and this is {environment.torchdata}"
    for name, axis in AXES.items():
        value = getattr(cell, name)
        if release(environment.torch) < axis.needs(value):
            needed = ".".join(map(str, axis.needs(value)))
            return f"{name}={spell(value)} needs torch {needed} or later, and this is {environment.torch}"
    if cell.strategy is not Strategy.DDP and not environment.on_gpu and release(environment.torch) < (2, 8):
        return f"strategy={cell.strategy} on CPU needs torch 2.8 or later, and this is {environment.torch}"
    # Before, a rank of a V sends to itself, which gloo cannot.
    if cell.pipeline is Pipeline.ZBV and not environment.on_gpu and release(environment.torch) < (2, 12):
        return f"pipeline=zbv on CPU needs torch 2.12 or later, and this is {environment.torch}"
    return contradiction(cell) or _driver_lacks(cell) or driver(cell.framework).unsupported(cell, environment)


def foreign_axes(cell: Cell) -> dict[str, str]:
    """The axes that must keep their defaults beside the cell's other settings, each with the words for why."""
    of_ddp = [name for name, axis in AXES.items() if axis.ddp_options or name in _OF_DDP]
    if cell.strategy is Strategy.DDP:
        foreign = dict.fromkeys(_OF_SHARDING, "is a setting of fsdp2 and hsdp, and the strategy is ddp")
    else:
        foreign = dict.fromkeys(of_ddp, f"is a setting of DDP, and the strategy is {cell.strategy}")
    if cell.is_a_pipeline and cell.replicas == 1:
        foreign |= dict.fromkeys(
            [*of_ddp, "strategy"], "needs replicas to join, and a pipeline has them from world_size=4"
        )
    if cell.is_a_pipeline:
        foreign |= dict.fromkeys(_NOT_IN_A_PIPELINE, "is not crossed with pipelines")
    if not cell.resumes:
        foreign |= dict.fromkeys(_OF_A_RESUME, "is a setting of a cell that resumes, and resume is none")
    return foreign


def contradiction(cell: Cell) -> str:
    """Settings that exclude each other on any stack."""
    if cell.workload == GRAPH:
        return f"only a hunt takes workload={GRAPH}. Spell one out, as in {AS_GRAPHS['sparse_sum']}"
    sharded = cell.strategy is not Strategy.DDP
    for name, why in foreign_axes(cell).items():
        if getattr(cell, name) != AXES[name].default:
            return f"{name} {why}"
    if reason := _against_a_pipeline(cell) if cell.is_a_pipeline else _against_a_resume(cell):
        return reason
    if cell.strategy is Strategy.HSDP and (cell.world_size < 4 or cell.world_size % 2):
        return "hsdp needs world_size=4 or a larger even number, for replicas of two shards each"
    if cell.world_size == 1 and (cell.joins or sharded):
        return "one rank has nothing to join or to shard"
    if cell.compile is not Compile.NONE and cell.checkpointing is Checkpointing.REENTRANT:
        return "torch.compile makes every checkpoint a non-reentrant one"
    return ""


def _against_a_pipeline(cell: Cell) -> str:
    if cell.framework is not Framework.TORCH:
        return f"a pipeline needs framework=torch, and the framework is {cell.framework}"
    if cell.world_size % RANKS_OF_A_PIPELINE:
        return f"a pipeline has {RANKS_OF_A_PIPELINE} ranks, so it needs an even world_size"
    if cell.strategy is Strategy.HSDP or cell.comm_hook is CommHook.POWER_SGD:
        return "hsdp and power_sgd are not crossed with pipelines"
    if cell.precision is Precision.FP16:
        return "a gradient scaler sees only its own stage's overflows, so a pipeline cannot use it"
    graph = graph_of(cell)
    if not graph:
        return f"a pipeline cannot cut {cell.workload} into stages. It takes {', '.join(AS_GRAPHS)} or a graph"
    if graph.named_by("out"):
        return "a block of a pipeline has one output, so its graph can have no step out"
    if cell.workload == "frozen_input" and cell.uses_reducer and cell.pipeline.stages == RANKS_OF_A_PIPELINE:
        return "the first rank would hold only a frozen stage, which DDP does not wrap"
    if cell.workload == "tied" and cell.replicas > 1 and cell.pipeline.stages > RANKS_OF_A_PIPELINE:
        return "each stage has a wrapper of its own, and two wrappers cannot share a weight"
    return ""


def _against_a_resume(cell: Cell) -> str:
    if cell.comm_hook is CommHook.POWER_SGD and not cell.resumes:
        return "one device cannot repeat power_sgd, so its reference is an unbroken run of itself, which needs resume"
    if cell.resumes and cell.joins:
        return "a loader gives each rank as many samples, so resume is not crossed with uneven_inputs"
    if (cell.shuffle or cell.loader is Loader.BY_LENGTH) and cell.batches_a_step == 1:
        return "an epoch of one rank without accumulation has too few samples to tell one order from another"
    if cell.saving is Saving.DCP and cell.optimizer is Optimizer.ZERO:
        return "get_state_dict reads an optimizer on every rank, and ZeRO gives its state on one"
    if cell.loader in (Loader.ITERABLE, Loader.BY_LENGTH):
        if cell.framework is not Framework.HF_TRAINER:
            return f"loader={cell.loader} is a setting of hf_trainer, and the framework is {cell.framework}"
        if cell.shuffle:
            return f"loader={cell.loader} has an order of its own, so it takes no shuffle"
    return ""


def not_expressed_by(framework: Framework) -> list[str]:
    """A driver that has never heard of an axis must not run its cells."""
    known = ("framework", *driver(framework).EXPRESSES)
    return [name for name, axis in AXES.items() if name not in known and not axis.ddp_options]


def _driver_lacks(cell: Cell) -> str:
    for name in not_expressed_by(cell.framework):
        if getattr(cell, name) != AXES[name].default:
            return f"the {cell.framework} driver cannot express {name}={spell(getattr(cell, name))}"
    return ""


def workload_lacks(cell: Cell, traits: Traits, environment: Environment) -> str:
    if traits.sparse and (environment.on_gpu or cell.strategy is not Strategy.DDP):
        return "only DDP on gloo can reduce a sparse gradient"
    if traits.sparse and cell.comm_hook is CommHook.FP16_COMPRESS:
        return "gloo cannot reduce a sparse gradient in fp16"
    if traits.sparse and cell.comm_hook is CommHook.POWER_SGD:
        return "PowerSGD cannot compress a sparse gradient"
    if cell.resumes and (traits.backwards > 1 or traits.graph_changes or traits.differs_by_rank):
        return f"{cell.workload} has several backwards or chooses its layers by the batch, which a resume cannot take"
    if traits.sparse and cell.framework is Framework.HF_TRAINER:
        return "the HF Trainer takes the norm of every gradient, which torch cannot do for a sparse one"
    if traits.backwards > 1 and cell.optimization is Optimization.AUTOMATIC:
        return f"{cell.workload} runs {traits.backwards} backwards a step, which needs manual optimization"
    if cell.resumes and cell.framework is Framework.HF_TRAINER and cell.has_own_workload and traits.ties_weights:
        return "the HF Trainer saves tied weights only in a model of transformers, and a cell wraps yours in another"
    graph = graph_of(cell)
    if graph and cell.precision is not Precision.FP32 and not graph.multiplies_matrices:
        return "autocast changes only linear layers, and this graph calls none"
    if cell.checkpointing is not Checkpointing.NONE and not traits.can_checkpoint:
        if graph:
            return "no layer of this graph both trains and has an input that needs a gradient, so none is checkpointed"
        return f"the model of {cell.workload} has no gradient_checkpointing_enable(options) method"
    return ""
