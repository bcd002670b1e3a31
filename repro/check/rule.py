"""What a rule is, and the order in which rules speak."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from ..catalogue import Bug
from ..core.outcome import Measure
from .evidence import Evidence
from .finding import Finding, Gap, Limit, Verified

Found = Finding | Gap | Limit | Measure | Verified
_Examine = Callable[[Evidence], Iterable[Found]]


class Topic(IntEnum):
    """The order of the output. The first finding gives the verdict, so the gravest come first."""

    ENDING = auto()
    RUN = auto()
    STRATEGY = auto()  # the strategy's own faults, which the later topics would put down to the script
    AGREEMENT = auto()
    LOST_GRADIENTS = auto()
    SAMPLE_WEIGHTS = auto()
    SYNC = auto()
    SCHEDULE = auto()
    DATA = auto()
    MISSING_GRADIENTS = auto()
    UPDATES = auto()
    ACCUMULATION = auto()
    SCOPE = auto()


class Needs(Enum):
    """Without it, a rule is not asked. A rule of the topic ``RUN`` then reports the gap."""

    A_RANK = auto()
    STEPS = auto()  # of data parallelism, watched without a hole. For DATA and SCHEDULE, of any strategy.
    STEPS_OF_EVERY_RANK = auto()


@dataclass(frozen=True)
class Rule:
    """All that it yields is dropped if a bug of ``superseded_by`` is found, which would mislead it."""

    examine: _Examine
    topic: Topic
    needs: Needs
    superseded_by: tuple[Bug, ...]


def rule(topic: Topic, needs: Needs = Needs.STEPS, superseded_by: tuple[Bug, ...] = ()) -> Callable[[_Examine], Rule]:
    """Makes a rule of a pure function in a module of ``rules``."""
    return lambda examine: Rule(examine, topic, needs, superseded_by)
