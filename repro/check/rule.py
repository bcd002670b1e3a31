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


class RuleGroup(IntEnum):
    """The order of the output. The first finding gives the verdict, so the gravest come first."""

    ENDING = auto()
    RUN = auto()
    AGREEMENT = auto()
    LOST_GRADIENTS = auto()
    MEAN = auto()
    GLOBAL_BATCH = auto()
    SUM = auto()
    SCHEDULE = auto()
    DATA = auto()
    MISSING_GRADIENTS = auto()
    UPDATES = auto()
    ACCUMULATION = auto()
    RESUME = auto()
    SCOPE = auto()


class Needs(Enum):
    """Without it, a rule is not asked. A rule of the group ``RUN`` then reports the gap."""

    A_RANK = auto()
    STEPS = auto()  # watched without a hole. The rules of the group DATA get one rank of each replica.
    STEPS_OF_EVERY_RANK = auto()


@dataclass(frozen=True)
class Rule:
    """All that it yields is dropped if a bug of ``superseded_by`` is found, which would mislead it."""

    examine: _Examine
    group: RuleGroup
    needs: Needs
    superseded_by: tuple[Bug, ...]


def rule(
    group: RuleGroup, needs: Needs = Needs.STEPS, superseded_by: tuple[Bug, ...] = ()
) -> Callable[[_Examine], Rule]:
    """Makes a rule of a pure function in ``invariants``, ``lints``, ``failures`` or ``coverage``."""
    return lambda examine: Rule(examine, group, needs, superseded_by)
