"""One combination of DDP's features."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from enum import Enum
from typing import Any, Mapping


class Word(str, Enum):
    """An enum that prints as its value on every Python."""

    def __str__(self) -> str:
        return str(self.value)


class Checkpointing(Word):
    NONE = "none"
    REENTRANT = "reentrant"
    NON_REENTRANT = "non_reentrant"


class Optimization(Word):
    AUTOMATIC = "automatic"
    MANUAL = "manual"
    MANUAL_NO_SYNC = "manual_no_sync"


class Precision(Word):
    FP32 = "32-true"
    BF16 = "bf16-mixed"
    FP16 = "16-mixed"


class Framework(Word):
    LIGHTNING = "lightning"
    TORCH = "torch"
    FABRIC = "fabric"
    ACCELERATE = "accelerate"
    HF_TRAINER = "hf_trainer"


class Buckets(Word):
    ONE = "one"
    MANY = "many"


WORKLOADS = ("mlp", "shared_block", "unused_branch", "bert", "gan_detach", "gan_toggle", "two_losses")


@dataclass(frozen=True)
class Cell:
    """The fields are the axes of ``matrix.yaml``, and their defaults are those of a suite."""

    static_graph: bool = False
    accumulate_grad_batches: int = 1
    checkpointing: Checkpointing = Checkpointing.NONE
    optimization: Optimization = Optimization.AUTOMATIC
    find_unused_parameters: bool = False
    precision: Precision = Precision.FP32
    workload: str = "mlp"
    framework: Framework = Framework.LIGHTNING
    world_size: int = 2
    buckets: Buckets = Buckets.ONE

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if isinstance(field.default, Word):
                object.__setattr__(self, field.name, type(field.default)(getattr(self, field.name)))

    @property
    def id(self) -> str:
        """A switch is named only when it is on, so that ``pytest -k static_graph`` selects by it."""
        parts = [
            self.framework.value,
            self.workload,
            "static_graph" if self.static_graph else "",
            f"accumulate{self.accumulate_grad_batches}",
            "" if self.checkpointing is Checkpointing.NONE else f"ckpt_{self.checkpointing}",
            self.optimization.value,
            "find_unused_parameters" if self.find_unused_parameters else "",
            {Precision.FP32: "fp32", Precision.BF16: "bf16", Precision.FP16: "fp16"}[self.precision],
            f"ranks{self.world_size}",
            "many_buckets" if self.buckets is Buckets.MANY else "",
        ]
        return "-".join(part for part in parts if part)

    @property
    def skips_sync(self) -> bool:
        """Whether some micro-batches run under ``no_sync``."""
        return self.accumulate_grad_batches > 1 and self.optimization is not Optimization.MANUAL

    @property
    def has_own_workload(self) -> bool:
        """Whether the workload is a user's ``module:factory``."""
        return ":" in self.workload

    def settings(self) -> dict[str, Any]:
        """Axis to value, as ``matrix.yaml`` and the JSON spell them."""
        values = {axis: getattr(self, axis) for axis in AXES}
        return {axis: value.value if isinstance(value, Word) else value for axis, value in values.items()}

    def changed(self, settings: Mapping[str, Any]) -> Cell:
        return dataclasses.replace(self, **settings)


AXES = tuple(field.name for field in dataclasses.fields(Cell))


@dataclass(frozen=True)
class Traits:
    """What a workload does on one device, as far as DDP cares. Measured, so a user's own model has them too."""

    backwards: int = 1  # for each micro-batch
    leaves_parameters_unused: bool = False
    graph_changes: bool = False
    can_checkpoint: bool = True
    checkpoints_a_parameter_twice: bool = False
