"""Reads from the autograd graph how much each sample or token weighs in a loss.

A loss is a sum of terms, and a term is a sum or a mean over items. The gradient that reaches a term's reduction,
over its count, is the weight of one item, however the script spelt the arithmetic.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from enum import Enum, auto
from typing import Any

import torch

from ...core.events.backward import LossReading, Term
from ...record import private_names
from . import places
from .sketch import is_low_precision

_KEEPS_VALUES = {
    "ToCopy", "Clone", "View", "Reshape", "ReshapeAlias", "UnsafeView", "Squeeze", "Unsqueeze", "Alias", "Neg",
    "Expand", "NanToNum", "Copys", "Warn", "WarnNotImplemented", "Rsub",
}  # fmt: skip
_BRANCHES = {"Add", "Sub", "Where"}
_MEAN = 1  # at::Reduction
_MOST_TERMS = 256  # a loop over the samples of a batch fits, and each term costs a hook


class _Path(Enum):
    """How a node is reached from the loss."""

    TRUNK = auto()
    BRANCH = auto()
    PRODUCT = auto()  # times something trained: a task's learnt weight, or another statistic of the batch


def _kind(node: Any) -> str:
    return re.sub(r"Backward\d*", "", node.name().rpartition("::")[2])


def _inputs(node: Any) -> list[tuple[Any, int]]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def _constant(node: Any) -> Any:
    """What a node multiplies its one differentiable input by, or ``None``."""
    kind, edges = _kind(node), node.next_functions
    if kind not in ("Mul", "Div") or len(_inputs(node)) != 1 or (kind == "Div" and edges[0][0] is None):
        return None
    value = torch.as_tensor(node._saved_other if edges[0][0] is not None else node._saved_self).detach().double()
    return value if kind == "Mul" else 1 / value


def _shape(node: Any) -> Any:
    """Of the node's input. Which of the three a node keeps depends on its kind and on the release."""
    for name in ("_saved_self_sym_sizes", "_saved_self_sizes"):
        if hasattr(node, name):
            return getattr(node, name)
    return node._saved_self.shape


def _size(node: Any) -> int:
    return math.prod(_shape(node))


def _reduction(node: Any) -> tuple[bool, float] | None:
    """Whether the node takes a mean, and over how many items. ``None`` if it is no reduction."""
    kind = _kind(node)
    if kind in ("Sum", "Mean", "Nansum"):
        return kind == "Mean", _size(node)
    if kind == "Dot" and len(_inputs(node)) == 1:
        return False, 0
    # Other losses keep it too, but only these are known to, so only they can show that it has been renamed.
    known = node.name() in ("NllLossBackward0", "MseLossBackward0")
    if private_names.read(node, "_saved_reduction") if known else getattr(node, "_saved_reduction", 0):
        count = float(node._saved_total_weight) if kind.startswith("NllLoss") else _size(node)
        return node._saved_reduction == _MEAN, count
    return None


def _factor_inside(node: Any) -> float:
    """A normaliser that was applied before the reduction, as in ``(losses * mask / mask.sum()).sum()``."""
    factor = 1.0
    while len(_inputs(node)) == 1:
        node = _inputs(node)[0][0]
        constant = _constant(node)
        if constant is None and _kind(node) not in _KEEPS_VALUES:
            break
        if constant is not None:
            kept = constant[constant != 0]
            mask = 1 < kept.numel() < constant.numel() and bool((kept == kept[0]).all())
            if kept.numel() and (mask or not constant.dim()):
                factor *= abs(float(kept[0]))
    return factor


def _location(node: Any) -> str | None:
    """Anomaly mode leaves on each node the stack that made it."""
    lines = []
    for text in reversed(node.metadata.get("traceback_", ())):
        match = re.match(r'\s*File "(.*)", line (\d+)', text)
        if match:
            lines.append((match.group(1), int(match.group(2))))
    return places.choose(lines)


class Loss:
    """Built before a backward, and read after it. ``LossReading`` says what each part means."""

    def __init__(self, roots: list[Any]) -> None:
        self.terms: list[Term] = []
        self.factors: list[float] = []
        self.divisors: list[float] = []
        self.constants: list[float] = []
        self._hooks: list[Any] = []
        self._seen: set[Any] = set()
        pending = [(r.grad_fn, r.output_nr, _Path.TRUNK, 1.0) for r in roots if r.grad_fn and r.numel() == 1]
        self.coupled = len(pending) < len(roots)
        while pending and len(self.terms) < _MOST_TERMS:
            pending += self._visit(*pending.pop())

    def _visit(self, node: Any, output: int, path: _Path, divided: float) -> list[tuple[Any, int, _Path, float]]:
        if (node, output) in self._seen:
            return []
        self._seen.add((node, output))
        kind, below = _kind(node), _inputs(node)
        if kind == "_DDPSink":
            # It passes the forward's outputs through, in order. Before them come DDP's own arguments.
            wanted = node.needs_input_grad[2 if hasattr(node, "state_dict") else 1 :]
            return [(child, number, path, divided) for child, number in below[sum(wanted[:output]) :][: wanted[output]]]
        reduction, constant = _reduction(node), _constant(node)
        if kind == "Sum" and _kind(below[0][0]) == "Stack" and _size(node) == len(below[0][0].next_functions):
            below = _inputs(below[0][0])  # another way to write a + b
        elif reduction and not (kind in ("Sum", "Mean") and reduction[1] == 1 and self._of_a_scalar(node)):
            self._add_term(node, *reduction, certain=path is not _Path.PRODUCT, divided=divided)
            return []
        elif constant is not None and constant.numel() == 1:
            self.constants.append(float(constant))
            divided *= abs(float(constant)) if kind == "Div" else 1
            if path is _Path.TRUNK:
                self.factors.append(float(constant))
                self.divisors += [float(1 / constant)] if kind == "Div" else []
        elif kind == "Mul":
            path = _Path.PRODUCT
        elif kind not in _KEEPS_VALUES | _BRANCHES and not reduction:
            self.coupled = self.coupled or kind != "AccumulateGrad"
            return []
        path = _Path.BRANCH if path is _Path.TRUNK and len(below) > 1 else path
        return [(child, number, path, divided) for child, number in reversed(below)]

    @staticmethod
    def _of_a_scalar(node: Any) -> bool:
        """``loss.mean()`` of what is one number already, as opposed to a mean over a batch of one."""
        return not _shape(node)

    def _add_term(self, node: Any, mean: bool, count: float, certain: bool, divided: float) -> None:
        inside = _factor_inside(node) if _kind(node) in ("Sum", "Mean") else 1.0
        self._hooks.append(node.register_hook(functools.partial(self._reached, len(self.terms))))
        location = _location(node)
        self.terms.append(Term(_kind(node), mean, float(count), inside, 0.0, location, certain, divided))

    def _reached(self, index: int, outgoing: Any, incoming: Any) -> None:
        if incoming[0] is not None:
            gradient, low_precision = abs(float(incoming[0].detach().sum())), is_low_precision(incoming[0])
            self.terms[index] = dataclasses.replace(self.terms[index], gradient=gradient, low_precision=low_precision)

    def reading(self, scale: float) -> LossReading:
        """``scale`` is the gradient scaler's factor."""
        terms = tuple(dataclasses.replace(term, gradient=term.gradient / scale) for term in self.terms)
        return LossReading(terms, tuple(self.factors), tuple(self.divisors), tuple(self.constants), self.coupled)

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._seen.clear()
