"""What a rank reports of its checkpoints, and of the state that a resume must bring back.

Tensors are sketches of what this rank holds, so a shard is compared with the same rank's shard.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping

from ..stored import Stored
from . import Event

TORCH_GENERATORS = ("torch's generator", "torch's CUDA generator")


@dataclass(frozen=True, order=True)
class Position:
    """A moment of training: after so many optimizer ``steps``, and so many ``backwards`` since the last of them."""

    steps: int = 0
    backwards: int = 0


@dataclass(frozen=True)
class Schedule:
    """A scheduler of torch. ``forecast`` has the rates that it would give next, where they were worked out."""

    kind: str
    numbers: Mapping[str, float]
    forecast: tuple[float, ...] = ()


@dataclass(frozen=True)
class OptimizerState:
    """``number`` is the same for as long as an optimizer holds the same tensors, and means nothing in another process.

    ``state`` is named as in ``head.weight: exp_avg``, and the ``settings`` of its groups as in ``lr of group 0``.
    """

    number: int
    weights: Mapping[str, Stored]
    state: Mapping[str, Stored] = field(default_factory=dict)
    settings: Mapping[str, float] = field(default_factory=dict)
    schedules: tuple[Schedule, ...] = ()


@dataclass(frozen=True)
class Holder:
    """The tensors that no optimizer holds, of one model or of one collection such as a moving average in a dict.

    ``number`` tells the models of one process apart, and is 0 for a collection. ``aliases`` are the variables and
    attributes that hold a collection. A model is ``trained`` if an optimizer has any of its weights, and was ``called``
    since the last step.
    """

    name: str
    tensors: Mapping[str, Stored]
    number: int = 0
    aliases: tuple[str, ...] = ()
    buffers: tuple[str, ...] = ()
    trained: bool = False
    called: bool = False


@dataclass(frozen=True)
class RandomState:
    """The states of the ``TORCH_GENERATORS`` that are in use, and the seed that torch was last given."""

    generators: tuple[bytes, ...]
    seed: int


@dataclass(frozen=True)
class LentRandomState(Event):
    """For a resumed rank's first forward. ``only_with`` are the inputs that it must have, if its place is in doubt."""

    state: RandomState
    only_with: tuple[str, ...] | None


@dataclass(frozen=True)
class MicroBatch(Event):
    """The forwards that lead to one backward.

    ``inputs`` has a digest of each tensor that a model was called with, and ``rows`` a fingerprint of each sample.
    ``holders`` are the buffers and small tensors from before the first forward, which may change them. Gradients are
    ``carried`` if the weights had any by then. ``random`` is the script's own state, after which it may have
    ``borrowed`` the unbroken run's. ``in_eval_mode`` has the class of each layer that ran so.
    """

    inputs: tuple[str, ...] = ()
    rows: tuple[str, ...] = ()
    holders: tuple[Holder, ...] = ()
    carried: bool = False
    random: RandomState | None = None
    borrowed: bool = False
    in_eval_mode: tuple[str, ...] = ()


@dataclass(frozen=True)
class StateSeen(Event):
    """As an optimizer is about to step. ``generators`` are digests of their states. ``epoch`` is Lightning's.

    The step is ``low_precision`` if a model has computed in fewer bits than float32. ``seed`` is torch's latest.
    """

    optimizer: OptimizerState
    holders: tuple[Holder, ...] = ()
    generators: Mapping[str, str] = field(default_factory=dict)
    loss_scale: Mapping[str, float] = field(default_factory=dict)
    epoch: int | None = None
    low_precision: bool = False
    seed: int = 0


@dataclass(frozen=True)
class DatasetRead(Event):
    """After the last step: fingerprints of a few samples, which fixed seeds make the same at every reading."""

    loader: int
    samples: tuple[str, ...]


@dataclass(frozen=True)
class Saved(Event):
    """All that a rank wrote at one ``position``, from the time that it ``began``. ``optimizers`` are as they were then.

    ``framework`` is the package that did the saving. A save in the ``background`` ``shares_weights`` if it was given
    the tensors that training changes, and the script did not wait for it.
    """

    position: Position
    began: float
    location: str | None = None
    framework: str = ""
    path: str = ""
    with_optimizer: bool = False
    background: bool = False
    shares_weights: bool = False
    optimizers: tuple[OptimizerState, ...] = ()


@dataclass(frozen=True)
class Loaded(Event):
    """The script has read tensors from a file or folder, which was last ``modified`` at this time."""

    path: str
    modified: float
    location: str | None = None


@dataclass(frozen=True)
class NoKeyMatched(Event):
    """``load_state_dict`` loaded nothing. It was given keys such as ``offered``, and lacked keys such as ``wanted``."""

    location: str | None
    offered: str
    wanted: str


@dataclass(frozen=True)
class HiddenStep(Event):
    """``torch.distributed.checkpoint`` has stepped an optimizer that had no state yet."""

    location: str | None


@dataclass(frozen=True)
class Hold:
    """A rank has saved at this ``position``, and waits until the files are kept."""

    position: Position
    with_optimizer: bool
