"""A small model that is spelt out in its name, such as ``graph.linear0.sparse.add1_2``.

The name lists the steps of the forward. Each makes a value, numbered from 1, out of the earlier ones that it names.
Value 0 is the input, and the last value is the prediction. Every value is a batch of rows of one width.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Iterator, Mapping

from .errors import BadInput, unknown

# Alone it stands for any graph, as in `hunt --only workload=graph`.
GRAPH = "graph"
WIDTH = 8  # also the rows of an embedding, so that any two weights can be tied
MOST_STEPS = 40  # far beyond what a hunt draws, and short enough for an id

_LINEAR = f"nn.Linear({WIDTH}, {WIDTH})"


@dataclass(frozen=True)
class Kind:
    """``forward`` is the source of the step's value, from ``{a}`` and ``{b}``. ``layer`` builds its ``{layer}``.

    The second number of a kind that ``borrows`` names the step whose layer it takes. Shrinking tries the kind that is
    ``simpler``. One that ``ends`` has no value that a later step could use.
    """

    numbers: int
    forward: str
    layer: str = ""
    borrows: bool = False
    in_place: bool = False
    ends: bool = False
    simpler: str = ""


KINDS: Mapping[str, Kind] = {
    "linear": Kind(1, "{layer}({a})", _LINEAR),
    "frozen": Kind(1, "{layer}({a})", f"{_LINEAR}.requires_grad_(False)", simpler="linear"),
    "norm": Kind(1, "{layer}({a})", f"nn.LayerNorm({WIDTH})", simpler="linear"),
    "tied": Kind(2, "{layer}({a})", _LINEAR, borrows=True, simpler="linear"),
    "reuse": Kind(2, "{layer}({a})", borrows=True, simpler="linear"),
    "embed": Kind(0, "{layer}(ids)", f"nn.Embedding({WIDTH}, {WIDTH})", simpler="linear"),
    "sparse": Kind(0, "{layer}(ids)", f"nn.Embedding({WIDTH}, {WIDTH}, sparse=True)", simpler="embed"),
    "unused": Kind(0, "", _LINEAR, ends=True),
    "add": Kind(2, "{a} + {b}"),
    "mul": Kind(2, "{a} * {b}.tanh()", simpler="add"),  # tanh keeps a product of products finite
    "tanh": Kind(1, "{a}.tanh()"),
    "view": Kind(1, f"{{a}}.view(-1, {WIDTH})"),
    "expand": Kind(1, f"{{a}}[:, :1].expand(-1, {WIDTH})", simpler="view"),
    "iadd": Kind(2, "{a}.add_({b})", in_place=True, simpler="add"),
    "imul": Kind(1, "{a}.mul_(0.5)", in_place=True, simpler="tanh"),
    "loss": Kind(1, "", ends=True),  # a second prediction, whose loss is added to the first
    "out": Kind(1, "", ends=True),  # the forward returns it, and no loss uses it
}
_TABLES = ("embed", "sparse")
_LENDERS = {"tied": ("linear", "frozen", *_TABLES), "reuse": ("linear", "frozen", "norm", "tied", *_TABLES)}
# Their backward does not read their result, so it may be overwritten.
_OVERWRITABLE = ("linear", "frozen", "norm", "tied", "reuse", *_TABLES, "add", "mul")


@dataclass(frozen=True)
class Step:
    kind: str
    numbers: tuple[int, ...] = ()

    def __str__(self) -> str:
        return self.kind + "_".join(map(str, self.numbers))

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.numbers[:1] if KINDS[self.kind].borrows else self.numbers


@dataclass(frozen=True)
class Graph:
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        return ".".join([GRAPH, *map(str, self.steps)])

    def numbered(self) -> Iterator[tuple[int, Step]]:
        return enumerate(self.steps, start=1)

    def step(self, number: int) -> Step:
        return self.steps[number - 1]

    @property
    def layers(self) -> int:
        return sum(bool(KINDS[step.kind].layer) for step in self.steps)

    @property
    def multiplies_matrices(self) -> bool:
        return any(step.kind in ("linear", "frozen", "tied") for step in self.steps)

    @property
    def prediction(self) -> int:
        return max((number for number, step in self.numbered() if not KINDS[step.kind].ends), default=0)

    def named_by(self, kind: str) -> list[int]:
        """The values that the steps of this kind take."""
        return [step.numbers[0] for step in self.steps if step.kind == kind]

    def layer_of(self, number: int) -> int:
        """The step that holds the layer which this one calls."""
        step = self.step(number)
        return step.numbers[1] if step.kind == "reuse" else number

    def looks_up(self, number: int) -> bool:
        """Whether it calls an embedding, which takes the ids and no value."""
        return self.step(self.layer_of(number)).kind in _TABLES

    def leading_to(self, *values: int) -> set[int]:
        """These values, and all that they are made of."""
        found = set(values)
        for number in range(len(self.steps), 0, -1):
            if number in found and not self.looks_up(number):
                found.update(self.step(number).inputs)
        return found

    @property
    def in_the_loss(self) -> set[int]:
        return self.leading_to(self.prediction, *self.named_by("loss"))

    def needs_a_gradient(self, value: int) -> bool:
        """Whether a layer that trains has a part in it."""
        kinds = [self.step(self.layer_of(number)).kind for number in self.leading_to(value) - {0}]
        return any(KINDS[kind].layer and kind != "frozen" for kind in kinds)

    @property
    def checkpointed(self) -> list[int]:
        """A reentrant checkpoint drops the gradients of a layer whose input needs none, on one device too."""
        found = []
        for number, step in self.numbered():
            trains = self.step(self.layer_of(number)).kind in ("linear", "norm", "tied")
            if trains and number in self.in_the_loss and self.needs_a_gradient(step.numbers[0]):
                found.append(number)
        return found

    def problem(self) -> str:
        """Why one device could not train it, or the empty string."""
        for number, step in self.numbered():
            if problem := self.problem_of(number):
                return f"step {number}, {step}, {problem}"
        return "" if self.needs_a_gradient(self.prediction) else "no layer that trains leads to its last value"

    def problem_of(self, number: int) -> str:
        step = self.step(number)
        kind = KINDS[step.kind]
        if len(step.numbers) != kind.numbers:
            return f"takes {kind.numbers} number(s), as in {Step(step.kind, (0, 1)[: kind.numbers])}"
        if max(step.numbers, default=0) >= number:
            return "names a value that comes later"
        if any(value and KINDS[self.step(value).kind].ends for value in step.inputs):
            return "names a step that has no value"
        if kind.borrows and not (step.numbers[1] and self.step(step.numbers[1]).kind in _LENDERS[step.kind]):
            return f"must name a step of these kinds second: {', '.join(_LENDERS[step.kind])}"
        if self.step(self.layer_of(number)).kind == "norm" and self._has_equal_columns(step.numbers[0]):
            return "normalises equal numbers, which leaves nothing but rounding"
        if kind.in_place and not (step.numbers[0] == number - 1 and self._may_be_overwritten(number - 1)):
            return "can only change the step just before it, which must be a layer, a sum, a product or a view of one"
        if kind.in_place and step.numbers[1:] and step.numbers[1] >= self._base_of(number - 1):
            return "adds a value to itself"
        return ""

    def _has_equal_columns(self, value: int) -> bool:
        if not value or "{layer}" in KINDS[self.step(value).kind].forward:
            return False
        return self.step(value).kind == "expand" or all(map(self._has_equal_columns, self.step(value).inputs))

    def _base_of(self, value: int) -> int:
        return self._base_of(value - 1) if value and self.step(value) == Step("view", (value - 1,)) else value

    def _may_be_overwritten(self, value: int) -> bool:
        base = self._base_of(value)
        return base > 0 and self.step(base).kind in _OVERWRITABLE


def is_a_graph(name: str) -> bool:
    return name.startswith(f"{GRAPH}.") and ":" not in name


@functools.lru_cache(maxsize=1024)
def parse(name: str) -> Graph:
    """Raises ``BadInput`` for a name that is no model which one device could train."""
    words = name.lower().replace("-", "_").split(".")[1:]
    if len(words) > MOST_STEPS:
        raise BadInput(f"a graph has at most {MOST_STEPS} steps, and this has {len(words)}. Shorten it.")
    steps = []
    for word in words:
        found = re.fullmatch(r"([a-z]+)_?((?:[0-9]{1,3}_)*[0-9]{1,3})?", word)
        if not found or found[1] not in KINDS:
            raise BadInput(unknown("step of a graph", found[1] if found else word, KINDS))
        steps.append(Step(found[1], tuple(map(int, found[2].split("_"))) if found[2] else ()))
    graph = Graph(tuple(steps))
    if problem := graph.problem():
        raise BadInput(f"{graph} is no model: {problem}. docs/hunt.md says how to spell one.")
    return graph
