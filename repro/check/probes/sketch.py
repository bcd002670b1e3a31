"""Sketches: small stand-ins for the tensors of a job, made by ``record.projection`` and stored many at a time.

A sketch costs one pass over its tensor, and a kilobyte on disk at most.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Iterable, Iterator, Mapping, Tuple

import torch

from ...core.sketches import Sketches
from ...core.trace import TraceWriter
from ...record import projection
from ...record.projection import WIDTH
from ...record.strategies import dtensor

_SMALL_WIDTH = 61  # a prime too. A tensor within WIDTH is kept whole.
# Up to this size, a call of torch costs more than the arithmetic, so such tensors are sketched all at once.
SMALL = 4096
_MOST_ITEMS = 256  # of one container: a longer one holds raw data, not tensors
_BEYOND_ANY_OFFSET = 1 << 40  # the address of a freed tensor is only its offset in the storage
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FLOATS = {torch.float32, torch.bfloat16, torch.float16, torch.float64}

# Where some elements start in the whole tensor, how many they are, and the size of the whole.
_Span = Tuple[int, int, int]


def _width(total: int) -> int:
    return total if total <= WIDTH else _SMALL_WIDTH if total <= SMALL else WIDTH


def is_freed(tensor: Any) -> bool:
    """FSDP frees the storage of a gathered parameter and keeps its shape. To read it is a segmentation fault."""
    if tensor.data_ptr() > _BEYOND_ANY_OFFSET:  # much quicker than making the storage's Python object
        return False
    return hasattr(tensor, "untyped_storage") and not tensor.untyped_storage().nbytes()


def flattened(tensor: Any) -> Any:
    """Of a plain tensor of any kind: its real numbers, in their own precision."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if type(tensor) in _PLAIN and tensor.layout is torch.strided and tensor.numel() and is_freed(tensor):
        return torch.zeros(0, device="cpu")
    return tensor.reshape(-1)


def _flat(tensor: Any) -> tuple[Any, _Span]:
    if not hasattr(tensor, "to_local"):
        flat = flattened(tensor)
        return flat, (0, len(flat), len(flat))
    part, start, total = dtensor.flat_part(tensor)
    flat, each = flattened(part), 2 if part.is_complex() else 1
    return flat, (each * start, len(flat), each * total)


def _precision(flat: Any) -> Any:
    return torch.float64 if flat.dtype == torch.float64 else torch.float32


def _fold(flat: Any, span: _Span) -> Any:
    return projection.by_index(flat, _precision(flat), span[0], span[2], _width(span[2]))


def sketch(tensor: Any) -> Any:
    flat, span = _flat(tensor)
    return flat.to(_precision(flat), copy=True) if len(flat) == span[2] <= WIDTH else _fold(flat, span)


class _Plan:
    """How to fold these spans at once, when they are laid end to end."""

    def __init__(self, spans: tuple[_Span, ...]) -> None:
        self.widths = [_width(total) for _, _, total in spans]
        columns, signs, filled = [], [], 0
        for (start, count, total), width in zip(spans, self.widths):
            indices, width = torch.arange(start, start + count, device="cpu"), max(width, 1)
            columns.append(filled + indices % width)
            rows = torch.div(indices, width, rounding_mode="floor")
            by_row = projection.signs(total, width, "cpu", torch.float32)
            signs.append(by_row[rows] if total > width else torch.ones(count, device="cpu"))
            filled += width if total else 0
        self.columns, self.signs = torch.cat(columns), torch.cat(signs)
        self.owners = torch.repeat_interleave(torch.tensor(self.widths, device="cpu"))


_plan = functools.lru_cache(maxsize=32)(_Plan)


def _end_to_end(tensors: list[Any]) -> Any:
    """On the CPU, where ``index_add_`` keeps its order, so that equal values give equal bits."""
    try:
        flat = torch._utils._flatten_dense_tensors(tensors)
    except RuntimeError:  # they are on several devices
        flat = torch._utils._flatten_dense_tensors([tensor.cpu() for tensor in tensors])
    return flat.to("cpu", _precision(flat))


class Sketchbook:
    """Tensors by name, to be stored as one record. A small one is only referred to, unless it came through ``add``."""

    def __init__(self, tensors: Iterable[tuple[str, Any]] = ()) -> None:
        self._pages = {name: None if tensor is None else self._page(tensor) for name, tensor in tensors}

    def __iter__(self) -> Iterator[str]:
        return iter(self._pages)

    def __contains__(self, name: str) -> bool:
        return name in self._pages

    @staticmethod
    def _page(tensor: Any) -> tuple[Any, _Span]:
        if type(tensor) in _PLAIN and tensor.dtype in _FLOATS and tensor.layout is torch.strided:
            count = tensor.numel()
            if count <= SMALL and not is_freed(tensor):
                return tensor, (0, count, count)
        flat, span = _flat(tensor)
        return (flat.to(_precision(flat)), span) if span[2] <= SMALL else (_fold(flat, span), (0, WIDTH, WIDTH))

    def add(self, name: str, fleeting: Any) -> None:
        """Add to what the name has so far."""
        values, span = self._page(fleeting.detach() if fleeting.requires_grad else fleeting)
        earlier = self._pages.get(name)
        if earlier:
            wide = torch.promote_types(values.dtype, torch.float32)
            self._pages[name] = earlier[0].reshape(-1).to(wide) + values.reshape(-1), span
        else:
            self._pages[name] = values.clone(), span

    def store(self, trace: TraceWriter, zeros: bool = True) -> Mapping[str, Any]:
        """Without ``zeros``, a tensor that is all zero is left out."""
        held = {name: page for name, page in self._pages.items() if page}
        if not held:
            return dict.fromkeys(self._pages)
        tensors, spans = zip(*held.values())
        plan = _plan(spans)
        with torch.no_grad():
            flat = _end_to_end(list(tensors))
            values = flat.new_zeros(len(plan.owners)).index_add_(0, plan.columns, flat * plan.signs)
            squares = values.double() ** 2
            norms = squares.new_zeros(len(spans)).index_add_(0, plan.owners, squares).sqrt()
        if not zeros and not norms.all():
            self._pages = {name: held[name] for name, norm in zip(held, norms.tolist()) if norm}
            return self.store(trace)
        widths: dict[str, int | None] = dict.fromkeys(self._pages)
        widths.update(zip(held, plan.widths))
        stored: Sketches = trace.store_many(widths, values, norms, math.isfinite(norms.sum()))
        return stored


def is_low_precision(tensor: Any) -> bool:
    """Whether it has fewer bits than float32, so that comparisons need a wider bound."""
    return tensor.element_size() < 4


def tensors_in(value: Any, depth: int = 4) -> Iterator[Any]:
    """The tensors of a batch or of a module's output, whatever holds them."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and not isinstance(value, (torch.nn.Module, type)):
        if isinstance(value, Mapping):
            value = list(value.values())
        elif not isinstance(value, (list, tuple)):
            value = list(getattr(value, "__dict__", {}).values())
        for item in value[:_MOST_ITEMS]:
            yield from tensors_in(item, depth - 1)
