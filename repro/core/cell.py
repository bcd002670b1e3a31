"""One combination of DDP's features. Each axis is declared here and nowhere else, after its evidence."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Mapping

from . import resume_axes
from .axes import Axis, Choice, Count, DdpSwitch, Flag, NameOrFactory, StringEnum, Switch, plain
from .errors import BadInput, unknown
from .graph import GRAPH, is_a_graph
from .observed import Observed
from .pipeline_axis import MICRO_BATCHES, RANKS_OF_A_PIPELINE, Pipeline, ran_that_schedule
from .resume_axes import Loader, Resume, Saving


def _took_every_micro_batch(cell: Cell, observed: Observed) -> str:
    backwards = len(observed.last_step)
    if not backwards or backwards % cell.accumulate_grad_batches:
        return f"the last step took {backwards} backwards, for {cell.accumulate_grad_batches} micro-batches"
    return ""


class Checkpointing(StringEnum):
    NONE = "none"
    REENTRANT = "reentrant"
    NON_REENTRANT = "non_reentrant"


def _recomputed(cell: Cell, observed: Observed) -> str:
    for rank in observed.ranks[-1:] if cell.is_a_pipeline else observed.ranks:  # a first stage may be frozen
        if rank.checkpointing != cell.checkpointing:
            return f"checkpointing was {rank.checkpointing}, not {cell.checkpointing}"
    return ""


class Optimization(StringEnum):
    AUTOMATIC = "automatic"
    MANUAL = "manual"
    MANUAL_NO_SYNC = "manual_no_sync"


def _synced_when_due(cell: Cell, observed: Observed) -> str:
    if cell.is_a_pipeline:  # its schedule decides when to sync
        return ""
    backwards = observed.last_step
    before_the_last_micro_batch = len(backwards) - len(backwards) // cell.accumulate_grad_batches
    for index, ranks in enumerate(backwards):
        collectives = ranks[0].collectives
        alike = len({backward.fingerprint for backward in ranks}) == 1
        if cell.skips_sync and index < before_the_last_micro_batch:
            if collectives or (alike and len(ranks) > 1):
                return f"backward {index + 1} of the last step was synced, or the ranks' batches are equal"
        elif collectives == 0 or (collectives is None and not alike):
            return f"backward {index + 1} of the last step was not synced"
    return ""


class Precision(StringEnum):
    FP32 = "32-true"
    BF16 = "bf16-mixed"
    FP16 = "16-mixed"


def _computed_in_it(cell: Cell, observed: Observed) -> str:
    halves = {Precision.BF16: "bfloat16", Precision.FP16: "float16"}
    for rank in observed.ranks:
        if cell.precision in halves:
            ran = halves[cell.precision] in rank.dtypes
        else:  # a user's model may hold half-precision weights of its own
            ran = cell.has_own_workload or set(rank.dtypes).isdisjoint(halves.values())
        if not ran:
            return f"the layers ran in {' and '.join(rank.dtypes)}, not in {cell.precision}"
        if (rank.loss_scale != 1) != (cell.precision is Precision.FP16):
            return f"the loss scale was {rank.loss_scale:g} under {cell.precision}"
    return ""


WORKLOADS: tuple[str, ...] = ("mlp", "shared_block", "unused_branch", "bert", "gan_detach", "gan_toggle", "two_losses")
WORKLOADS += ("branch_by_rank", "branch_by_micro_batch", "tied", "sparse_embedding", "sparse_sum", "frozen_input")


def _ran_through_the_wrapper(cell: Cell, observed: Observed) -> str:
    """That it was this workload is the reference's to show, which builds its own by the same name."""
    return "" if all(rank.wrapping.mesh for rank in observed.ranks) else "the model never ran through DDP"


class Framework(StringEnum):
    LIGHTNING = "lightning"
    TORCH = "torch"
    FABRIC = "fabric"
    ACCELERATE = "accelerate"
    HF_TRAINER = "hf_trainer"


# The packages through which each calls backward. One that is built on another comes before it.
_CALLERS = {
    Framework.HF_TRAINER: {"transformers.trainer"},
    Framework.ACCELERATE: {"accelerate.accelerator"},
    Framework.LIGHTNING: {"lightning.pytorch", "pytorch_lightning.trainer"},
    Framework.FABRIC: {"lightning.fabric", "lightning_fabric.fabric"},
}


def _called_backward(cell: Cell, observed: Observed) -> str:
    for rank in observed.ranks:
        callers = (framework for framework, packages in _CALLERS.items() if packages.intersection(rank.callers))
        seen = next(callers, Framework.TORCH)
        if seen is not cell.framework:
            return f"backward was called by {seen}, not by {cell.framework}"
    return ""


def _spanned_the_ranks(cell: Cell, observed: Observed) -> str:
    for rank in observed.ranks:
        if rank.wrapping.world_size != cell.replicas:
            return f"world_size was {rank.wrapping.world_size}, not {cell.replicas}"
    return ""


class Buckets(StringEnum):
    ONE = "one"
    MANY = "many"


_TINY_BUCKET_MB = 1e-6  # one byte, which gives each parameter its own


def _filled_the_buckets(cell: Cell, observed: Observed) -> str:
    for rank in observed.ranks if cell.uses_reducer else ():
        seen = Buckets.MANY if rank.wrapping.parts > 1 else Buckets.ONE
        # A user's model may be too large for one, and a sparse gradient always has its own.
        needs_more = seen is Buckets.MANY and (cell.has_own_workload or "sparse" in cell.workload)
        if seen is not cell.buckets and not needs_more and rank.wrapping.tensors > 1:
            return f"DDP used {rank.wrapping.parts} bucket(s), not {cell.buckets}"
    return ""


class Strategy(StringEnum):
    DDP = "ddp"
    FSDP2 = "fsdp2"
    HSDP = "hsdp"


def _sharded_so(cell: Cell, observed: Observed) -> str:
    wrapping = observed.ranks[0].wrapping
    seen = Strategy.DDP if not wrapping.sharded else Strategy.HSDP if len(wrapping.mesh) > 1 else Strategy.FSDP2
    return "" if seen is cell.strategy else f"the strategy was {seen}, not {cell.strategy}"


class ShardedUnits(StringEnum):
    LAYER = "layer"
    MODEL = "model"


def _had_those_units(cell: Cell, observed: Observed) -> str:
    wrapping = observed.ranks[0].wrapping
    # A user's model may be one layer, and all the layers of a graph may be tied.
    if wrapping.sharded and (wrapping.parts > 1) != (cell.sharded_units is ShardedUnits.LAYER):
        may_be_one = cell.has_own_workload or is_a_graph(cell.workload)
        return "" if may_be_one and wrapping.parts == 1 else f"the model had {wrapping.parts} unit(s)"
    return ""


class Optimizer(StringEnum):
    LOCAL = "local"
    ZERO = "zero"


def _stepped_with_it(cell: Cell, observed: Observed) -> str:
    for rank in observed.ranks:
        if (rank.optimizers == ("ZeroRedundancyOptimizer",)) != (cell.optimizer is Optimizer.ZERO):
            return f"the optimizer was {' and '.join(rank.optimizers)}, not {cell.optimizer}"
    return ""


class CommHook(StringEnum):
    NONE = "none"
    ALLREDUCE = "allreduce"
    FP16_COMPRESS = "fp16_compress"
    POWER_SGD = "power_sgd"


def _reduced_through_it(cell: Cell, observed: Observed) -> str:
    for rank in observed.ranks if cell.comm_hook is not CommHook.NONE else ():  # a fix may bring a hook of its own
        if plain(rank.wrapping.comm_hook) != plain(f"{cell.comm_hook}_hook"):
            return f"the comm hook was {rank.wrapping.comm_hook or 'none'}, not {cell.comm_hook}"
        if cell.comm_hook is CommHook.POWER_SGD and not rank.compressed:
            return "PowerSGD compressed no gradient"
    return ""


class UnevenInputs(StringEnum):
    NONE = "none"
    JOIN = "join"
    JOIN_ACTIVE = "join_active"


def _last_rank_ran_out(cell: Cell, observed: Observed) -> str:
    """The reference divides as the cell says, so a match shows which divisor DDP took."""
    first, last = observed.ranks[0].backward_count, observed.ranks[-1].backward_count
    if (last < first) != (cell.uneven_inputs is not UnevenInputs.NONE):
        return f"the first rank ran {first} backwards and the last {last}, with uneven_inputs={cell.uneven_inputs}"
    return ""


class Compile(StringEnum):
    NONE = "none"
    DDP_OPTIMIZER = "ddp_optimizer"
    PYTHON_REDUCER = "python_reducer"


def _compiled_so(cell: Cell, observed: Observed) -> str:
    for rank in observed.ranks if cell.compile is not Compile.NONE else ():  # a user's model may compile itself
        if not rank.compiled_graphs:
            return "no graph was compiled"
        if rank.wrapping.switches.get("_use_python_reducer", False) != (cell.compile is Compile.PYTHON_REDUCER):
            return f"DDP's reducer was not that of {cell.compile}"
    return ""


def _axis(axis: Axis) -> Any:
    return dataclasses.field(default=axis.default, metadata={"axis": axis})


@dataclass(frozen=True)
class Cell:
    """The fields are the axes of ``matrix.yaml``. A new one goes last: their order deals the cells of a shard."""

    static_graph: bool = _axis(DdpSwitch())
    accumulate_grad_batches: int = _axis(Count((1, 2, 3), _took_every_micro_batch, most=256, prefix="accumulate"))
    checkpointing: Checkpointing = _axis(
        Choice(
            Checkpointing.NONE,
            _recomputed,
            labels={"reentrant": "ckpt_reentrant", "non_reentrant": "ckpt_non_reentrant"},
        )
    )
    optimization: Optimization = _axis(
        Choice(Optimization.AUTOMATIC, _synced_when_due, labels={"automatic": "automatic"})
    )
    find_unused_parameters: bool = _axis(DdpSwitch())
    precision: Precision = _axis(
        Choice(
            Precision.FP32,
            _computed_in_it,
            labels={Precision.FP32: "fp32", Precision.BF16: "bf16", Precision.FP16: "fp16"},
            also={
                Precision.FP32: ("32", "fp32", "float32"),
                Precision.BF16: ("bf16", "bfloat16"),
                Precision.FP16: ("16", "fp16", "float16"),
            },
        )
    )
    workload: str = _axis(NameOrFactory((*WORKLOADS, GRAPH), _ran_through_the_wrapper))
    framework: Framework = _axis(Choice(Framework.LIGHTNING, _called_backward, labels={"lightning": "lightning"}))
    world_size: int = _axis(Count((2, 3, 4), _spanned_the_ranks, most=128, prefix="ranks"))
    buckets: Buckets = _axis(
        Choice(
            Buckets.ONE,
            _filled_the_buckets,
            labels={Buckets.MANY: "many_buckets"},
            ddp_options=lambda buckets: {"bucket_cap_mb": _TINY_BUCKET_MB} if buckets is Buckets.MANY else {},
        )
    )
    gradient_as_bucket_view: bool = _axis(DdpSwitch())
    skip_all_reduce_unused_params: bool = _axis(DdpSwitch(since=(2, 8)))
    strategy: Strategy = _axis(Choice(Strategy.DDP, _sharded_so, since=(2, 6)))
    sharded_units: ShardedUnits = _axis(Choice(ShardedUnits.LAYER, _had_those_units, labels={"model": "one_unit"}))
    reduce_scatter_unused_params: bool = _axis(Switch(since=(2, 13)))
    optimizer: Optimizer = _axis(Choice(Optimizer.LOCAL, _stepped_with_it))
    comm_hook: CommHook = _axis(
        Choice(
            CommHook.NONE,
            _reduced_through_it,
            labels={"allreduce": "allreduce_hook", "fp16_compress": "fp16_hook", "power_sgd": "power_sgd_hook"},
            later={CommHook.POWER_SGD: (1, 13)},  # its state cannot be saved before
        )
    )
    uneven_inputs: UnevenInputs = _axis(Choice(UnevenInputs.NONE, _last_rank_ran_out))
    compile: Compile = _axis(
        Choice(
            Compile.NONE,
            _compiled_so,
            labels={"ddp_optimizer": "compile_ddp_optimizer", "python_reducer": "compile_python_reducer"},
            since=(2, 4),
            # Before, the usual reducer stays in charge unless DDP's own forward is compiled, which no cell does.
            later={Compile.PYTHON_REDUCER: (2, 7)},
        )
    )
    # From this release a schedule divides by its micro-batches, and the V schedule exists.
    pipeline: Pipeline = _axis(
        Choice(
            Pipeline.NONE,
            ran_that_schedule,
            labels={member: f"pipeline_{member}" for member in Pipeline if member.schedule},
            since=(2, 7),
        )
    )
    resume: Resume = _axis(
        Choice(
            Resume.NONE,
            resume_axes.went_on_from_a_save,
            labels={member: f"resume_{member}" for member in Resume if member is not Resume.NONE},
            since=(2, 0),
        )
    )
    saving: Saving = _axis(Choice(Saving.USUAL, resume_axes.saved_so, since=(2, 3)))
    loader: Loader = _axis(
        Choice(
            Loader.PLAIN,
            resume_axes.read_through_it,
            labels={member: f"{member}_loader" for member in Loader if member is not Loader.PLAIN},
        )
    )
    shuffle: bool = _axis(Flag(resume_axes.shuffled_so))
    workers: int = _axis(Count((0, 1, 2), resume_axes.had_those_workers, most=8, prefix="workers"))

    def __post_init__(self) -> None:
        for name, axis in AXES.items():
            if isinstance(axis, Choice):
                object.__setattr__(self, name, type(axis.default)(getattr(self, name)))

    @property
    def id(self) -> str:
        labels = [AXES[name].label(getattr(self, name)) for name in _WHAT_RAN_FIRST]
        return "-".join(filter(None, labels))

    @property
    def skips_sync(self) -> bool:
        """Whether some micro-batches run under ``no_sync``."""
        accumulates = self.accumulate_grad_batches > 1 and not self.is_a_pipeline  # each step() of a schedule syncs
        return accumulates and self.optimization is not Optimization.MANUAL

    @property
    def is_a_pipeline(self) -> bool:
        return self.pipeline is not Pipeline.NONE

    @property
    def resumes(self) -> bool:
        return self.resume is not Resume.NONE

    @property
    def replicas(self) -> int:
        """How many copies of the model train side by side."""
        return self.world_size // RANKS_OF_A_PIPELINE if self.is_a_pipeline else self.world_size

    @property
    def batches_a_step(self) -> int:
        """Of all replicas together."""
        return self.accumulate_grad_batches * self.replicas * (MICRO_BATCHES if self.is_a_pipeline else 1)

    @property
    def uses_reducer(self) -> bool:
        """Whether DDP's own reducer syncs the gradients, which is what DDP's options and classic bugs are about."""
        alone = self.is_a_pipeline and self.replicas == 1
        return self.strategy is Strategy.DDP and self.compile is not Compile.PYTHON_REDUCER and not alone

    @property
    def skips_unused_buckets(self) -> bool:
        """The setting acts only with DDP's own search, and on a bucket that holds nothing but unused parameters."""
        searches = self.uses_reducer and (self.find_unused_parameters or self.static_graph)
        return self.skip_all_reduce_unused_params and searches and self.buckets is Buckets.MANY

    @property
    def gathers_in_bf16(self) -> bool:
        """A sharded model does so with all its weights, also those that autocast would leave alone."""
        return self.strategy is not Strategy.DDP and self.precision is Precision.BF16

    @property
    def joins(self) -> bool:
        return self.uneven_inputs is not UnevenInputs.NONE

    @property
    def has_own_workload(self) -> bool:
        """Whether the workload is a user's ``module:factory``."""
        return ":" in self.workload

    def settings(self) -> dict[str, Any]:
        """Axis to value, as ``matrix.yaml`` and the JSON spell them."""
        settings = {}
        for name in AXES:
            value = getattr(self, name)
            settings[name] = value.value if isinstance(value, StringEnum) else value
        return settings

    def changed(self, settings: Mapping[str, Any]) -> Cell:
        return dataclasses.replace(self, **settings)

    def ddp_options(self) -> dict[str, Any]:
        """The arguments of ``DistributedDataParallel``."""
        options: dict[str, Any] = {}
        for name, axis in AXES.items():
            if axis.ddp_options:
                options.update(axis.ddp_options(getattr(self, name)))
        return options

    def without_effect(self, observed: Observed) -> str:
        """The first setting that did not take effect, or the empty string. A match without it proves nothing."""
        for name in _WHAT_RAN_FIRST:
            if problem := AXES[name].evidence(self, observed):
                return problem
        return ""


def axes_of(kind: Any) -> dict[str, Axis]:
    axes = {}
    for field in dataclasses.fields(kind):
        if "axis" not in field.metadata:
            raise TypeError(f"{field.name} is no axis, so nothing would show that it took effect. Give it _axis(...).")
        axes[field.name] = field.metadata["axis"]
        axes[field.name].name = field.name
    return axes


AXES = axes_of(Cell)
_WHAT_RAN_FIRST = tuple(dict.fromkeys(("framework", "workload", *AXES)))


def axis_named(text: str, also: tuple[str, ...] = ()) -> str:
    """The name of the axis that a person means, or one of ``also``."""
    for name in (*AXES, *also):
        if plain(name) == plain(text):
            return name
    raise BadInput(unknown("axis", text, (*AXES, *also)))
