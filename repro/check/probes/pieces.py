"""For optimizers that hold other tensors than the model computes with: flat shards, partitions or master weights.

Such a tensor is a *piece*. It gets a gradient although no backward reaches it at its size. It need not be known which
piece belongs to which layer. The gradients of the model's own tensors and those of the pieces are projected by the
values of their weights, and then the two sides add up to the same.
"""

from __future__ import annotations

from typing import Any, Iterable, Mapping

import torch

from ...core.events.sharding import StandsFor
from ...core.trace import Stored
from ...record import projection
from ...record.leaves import leaves_behind
from ...record.strategies import flat
from .journal import RankJournal
from .parameters import Member, Parameters
from .sketch import Sketchbook, flattened, is_low_precision
from .tensors import laid_out_like, local


class Pieces:
    def __init__(self, journal: RankJournal, parameters: Parameters) -> None:
        self._journal, self._parameters = journal, parameters
        self._whole: set[int] = set()  # by id, the tensors of optimizers that a backward reaches as they are
        self._told: set[str] = set()
        self._in_float16 = False
        self._suspected = True
        self.in_use = self.low_precision = False

    def _suspect(self) -> bool:
        """Whether some tensor of an optimizer is still unaccounted for. ZeRO-3's holds none between its steps."""
        sizes = self._parameters.sizes
        self._suspected = self.in_use or not sizes or not self._whole.issuperset(sizes)
        return self._suspected

    def look_behind(self, roots: Iterable[Any]) -> None:
        """Before a backward from these tensors: if there may be pieces, name the tensors that they stand for."""
        if not self._suspect():
            return
        leaves = leaves_behind(roots)
        reached = set(map(id, leaves))
        for member in self._parameters.members.values():
            if id(member.strategy.in_forward(member.parameter)) in reached and self._is_whole(member):
                self._whole.add(id(member.parameter))
        if self._suspect():
            self._parameters.add_leaves(leaves)

    def _is_whole(self, member: Member) -> bool:
        return member.layout.readable and self._parameters.sizes.get(id(member.parameter)) == member.parameter.numel()

    def stand_for(self, name: str, member: Member, leaf: Any) -> bool:
        """Asked as the leaf's gradient arrives: whether pieces may be what an optimizer holds in its place."""
        if not self._suspected or self._is_whole(member):
            return False
        if name not in self._told:
            self._told.add(name)
            self._parameters.note_slice(name, leaf)
            pieces = [
                each
                for each in (member.parameter, *(held for held, _ in flat.parts_of(leaf)))
                if id(each) in self._parameters.sizes
            ]
            self._journal.write(StandsFor(name, self._parameters.names(pieces)))
        self._in_float16 |= leaf.dtype == torch.float16
        self.in_use, self.low_precision = True, self.low_precision or is_low_precision(leaf)
        return True

    def trained_part(self, gradient: Any, leaf: Any) -> Any:
        """FSDP1's flat parameter also gets a gradient where it holds frozen layers, which no optimizer is given."""
        idle = [span for held, span in flat.parts_of(leaf) if id(held) not in self._parameters.sizes]
        if idle and id(leaf) not in self._parameters.sizes:
            gradient = gradient.clone()
            for span in idle:
                gradient[span] = 0
        return gradient

    def project(self, gradient: Any, weight: Any) -> Any:
        values, weights = flattened(local(gradient)), flattened(local(weight))
        if len(values) != len(weights):
            raise ValueError(f"a gradient of {len(values)} elements came for a weight of {len(weights)}")
        return projection.by_value(values, weights, self._in_float16)

    def is_piece(self, parameter: Any) -> bool:
        return self.in_use and id(parameter) in self._parameters.sizes and id(parameter) not in self._whole

    def store(self, gradients: Iterable[tuple[Any, Any]]) -> Mapping[str, Stored]:
        """Of these pairs of a tensor and its gradient, those of the pieces."""
        book = Sketchbook()
        for parameter, gradient in gradients if self.in_use else ():
            if gradient is not None and self.is_piece(parameter) and gradient.shape == parameter.shape:
                [name] = self._parameters.names([parameter])
                book.add(name, self.project(laid_out_like(gradient, parameter), parameter))
        return book.store(self._journal.trace)

    def gradients(self) -> Mapping[str, Stored]:
        """As they are now."""
        return self.store((parameter, parameter.grad) for parameter in self._parameters.by_name.values())
