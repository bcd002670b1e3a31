"""What an axis is, and its kinds. ``cell.py`` declares the axes themselves."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from enum import Enum
from typing import Any, Callable, Mapping, Sequence, Tuple

from . import graph
from .errors import BadInput, unknown
from .observed import Observed

# Given a cell's settings by axis and what its ranks did: how the setting did not take effect, or the empty string.
Evidence = Callable[[Any, Observed], str]
DdpOptions = Callable[[Any], Mapping[str, object]]
Release = Tuple[int, ...]

_LONGEST_QUOTE = 80


class StringEnum(str, Enum):
    """An enum that prints as its value on every Python."""

    def __str__(self) -> str:
        return str(self.value)


def plain(name: str) -> str:
    """A name without its letter case, separators and typographic quotes."""
    return re.sub(r"[\s_\-\u2010-\u2014]+", "", name.strip("\u2018\u2019\u201c\u201d")).lower()


def spell(value: object) -> str:
    """A value as ``matrix.yaml`` and ``--only`` take it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


class Axis(ABC):
    """Its values and their spellings, its part of a cell's id, and the evidence that it took effect.

    ``ddp_options`` turns a value into arguments of ``DistributedDataParallel``. Every driver passes those on or says
    that it cannot. Any other axis is ``unsupported`` beyond its default until a driver lists it in ``EXPRESSES``.

    ``values`` are those that a hunt tries, the simplest first. Any but the default needs torch ``since`` or later.
    """

    name: str  # that of its field in Cell

    def __init__(
        self,
        default: Any,
        values: Sequence[Any],
        evidence: Evidence,
        ddp_options: DdpOptions | None = None,
        since: Release = (),
    ) -> None:
        if not callable(evidence):
            raise TypeError("an axis needs evidence that it took effect: without it a match would prove nothing")
        self.default, self.values, self.since = default, tuple(values), since
        self.evidence, self.ddp_options = evidence, ddp_options

    def needs(self, value: Any) -> Release:
        """The first torch that has this value."""
        return () if value == self.default else self.since

    @abstractmethod
    def parse(self, text: str) -> Any:
        """The value that a person means. Raises ``BadInput``."""

    @abstractmethod
    def label(self, value: Any) -> str:
        """Its part of the id. A new axis gives none for its default, so that old cells keep their ids."""

    def _look_up(self, text: str, spellings: Mapping[str, Any], shown: Sequence[str]) -> Any:
        for spelling, value in spellings.items():
            if plain(spelling) == plain(text) and not text.startswith("-"):
                return value
        raise BadInput(unknown(f"{self.name} value", text, shown))


class Flag(Axis):
    """A setting that is off unless it is asked for."""

    def __init__(self, evidence: Evidence, since: Release = ()) -> None:
        super().__init__(False, (False, True), evidence, since=since)

    def parse(self, text: str) -> Any:
        off, on = ("false", "no", "off", "n", "0"), ("true", "yes", "on", "y", "1")
        return self._look_up(text, {**dict.fromkeys(off, False), **dict.fromkeys(on, True)}, ["false", "true"])

    def label(self, value: Any) -> str:
        """Named only when it is on, so that ``pytest -k static_graph`` selects by it."""
        return self.name if value else ""


class Switch(Flag):
    """A flag that the wrapper keeps under the same name."""

    def __init__(self, since: Release = ()) -> None:
        super().__init__(self._kept_by_the_wrapper, since)

    def _kept_by_the_wrapper(self, cell: Any, observed: Observed) -> str:
        wanted = getattr(cell, self.name)
        for rank in observed.ranks:
            seen = rank.wrapping.switches.get(self.name, False)
            if seen != wanted:
                return f"{self.name} was {seen}, not {wanted}"
        return ""


class DdpSwitch(Switch):
    """An argument of DDP whose default must be False: off is left unsaid, for the releases that lack it."""

    def __init__(self, since: Release = ()) -> None:
        super().__init__(since)
        self.ddp_options = lambda on: {self.name: True} if on else {}


class Count(Axis):
    """The first value is the default. ``most`` stops a typo from forking a thousand ranks.

    It starts at 0 only if that is its default, which the id then leaves out.
    """

    def __init__(self, values: Sequence[int], evidence: Evidence, *, most: int, prefix: str) -> None:
        super().__init__(values[0], values, evidence)
        self._most, self._prefix = most, prefix

    def parse(self, text: str) -> Any:
        number = re.fullmatch(r"\+?([0-9]{1,9})(\.0*)?", text)
        least = min(1, self.default)
        if not number or not least <= int(number[1]) <= self._most:
            allowed = f"a whole number from {least} to {self._most}"
            raise BadInput(f"{self.name} is {text[:_LONGEST_QUOTE]!r}. Allowed: {allowed}.")
        return int(number[1])

    def label(self, value: Any) -> str:
        return f"{self._prefix}{value}" if value else ""


class Choice(Axis):
    """A member of the default's enum. ``also`` has further spellings, and ``labels`` replace a value in the id.

    The default is left out of the id, unless it has a label. ``later`` has the values that came after ``since``.
    """

    def __init__(
        self,
        default: StringEnum,
        evidence: Evidence,
        *,
        labels: Mapping[Any, str] | None = None,
        also: Mapping[Any, Sequence[str]] | None = None,
        ddp_options: DdpOptions | None = None,
        since: Release = (),
        later: Mapping[Any, Release] | None = None,
    ) -> None:
        super().__init__(default, list(type(default)), evidence, ddp_options, since)
        self._labels, self._also, self._later = labels or {}, also or {}, later or {}

    def needs(self, value: Any) -> Release:
        return self._later.get(value) or super().needs(value)

    def parse(self, text: str) -> Any:
        spellings = {member.value: member for member in type(self.default)}
        shown = list(spellings)
        if "none" in spellings:  # as YAML spells it
            spellings.update(dict.fromkeys(("false", "no", "off", "null", "~"), spellings["none"]))
        for member, others in self._also.items():
            spellings.update(dict.fromkeys(others, member))
        return self._look_up(text, spellings, shown)

    def label(self, value: Any) -> str:
        return self._labels.get(value, "" if value is self.default else str(value))


class NameOrFactory(Axis):
    """One of ``names``, the first by default, a graph, or a user's ``module:factory``."""

    _FACTORY = re.compile(r"[^\W\d]\w*(\.\w+)*:\w+(\.\w+)*")

    def __init__(self, names: Sequence[str], evidence: Evidence) -> None:
        super().__init__(names[0], names, evidence)

    def parse(self, text: str) -> Any:
        if self._FACTORY.fullmatch(text):
            return text
        if graph.is_a_graph(text.lower()):
            return str(graph.parse(text))
        return self._look_up(text, dict(zip(self.values, self.values)), [*self.values, "MODULE:FACTORY"])

    def label(self, value: Any) -> str:
        return str(value)
