"""The gradient that one process has after the same micro-batches."""

from __future__ import annotations

from typing import Any, Iterable


class GradientSum:
    """The parts are torch tensors. A total is ``None`` until a part comes.

    ``norms`` add up the sizes of the parts. An error is taken against those, so parts that cancel do not magnify it.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.totals: dict[str, Any] = dict.fromkeys(names)
        self.norms = dict.fromkeys(self.totals, 0.0)

    def add(self, name: str, part: Any, norm: float) -> None:
        self.totals[name] = part if self.totals[name] is None else self.totals[name] + part
        self.norms[name] += norm
