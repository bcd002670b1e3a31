"""What a rank reports of the experiments that ``check`` makes with a script, beyond watching it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Mapping

from ..stored import Stored
from . import Event


class Deal(Enum):
    """How one global batch is given to the ranks. The second way shows the noise that the third must exceed."""

    AS_IT_WAS = auto()
    SHUFFLED_WITHIN_RANKS = auto()
    ACROSS_RANKS = auto()


@dataclass(frozen=True)
class RedealBegan(Event):
    """Ranks with the same ``dataset`` mean the same sample by the same index."""

    dataset: str


@dataclass(frozen=True)
class LayerOutput:
    """The sum of its ``squares`` does not depend on the order of the samples. It ``exchanged`` values with a rank."""

    kind: str
    location: str | None
    elements: int
    squares: float
    exchanged: bool = False


@dataclass(frozen=True)
class Redealt(Event):
    """An optimizer would have stepped on these gradients. It is ``low_precision`` if a layer ran in 16 bits."""

    deal: Deal
    gradients: Mapping[str, Stored | None]
    layers: tuple[LayerOutput, ...] = ()
    low_precision: bool = False


class MadeUp(Enum):
    """The gradients of a round of a trial."""

    PLAIN = auto()
    SHIFTED = auto()  # an amount is added to one replica's and taken from another's
    UNEVEN = auto()  # other layers, shards and stages have most of the norm
    HALVED = auto()  # the first half of each tensor's is zero when the optimizer steps


@dataclass(frozen=True)
class TrialEnded(Event):
    """After each ``Step`` on made-up gradients: the second half of each tensor's weights.

    The step was ``silent`` if it called no collective.
    """

    second_halves: Mapping[str, Stored]
    silent: bool = True


@dataclass(frozen=True)
class TrialStep(Event):
    """Comes before each ``Step`` on made-up gradients. ``norms`` are exact, and in the order of the step's gradients.

    ``limits`` are the lines and limits of torch's clips. ``edit`` is the script's last line that scaled a tensor.
    """

    kind: MadeUp
    backwards: int
    norms: tuple[float, ...]
    limits: tuple[tuple[str | None, float], ...] = ()
    edit: str | None = None


@dataclass(frozen=True)
class FirstStep(Event):
    """Sums of squares, by parameter. ``inputs`` has the sum and the sum of squares of the model's first input.

    It is ``low_precision`` if a layer ran in 16 bits.
    """

    inputs: tuple[float, float]
    drew_random_numbers: bool
    weights: Mapping[str, float]
    gradients: Mapping[str, float]
    low_precision: bool = False
