"""A tensor as a record holds it."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Stored:
    """A recorded tensor. ``offset`` is ``None`` where only its digest and norm were kept."""

    path: str
    offset: int | None
    shape: tuple[int, ...]
    dtype: str
    digest: str
    norm: float

    @property
    def finite(self) -> bool:
        return math.isfinite(self.norm)

    def load(self) -> Any:
        """The values, as a flat numpy array."""
        import numpy

        if self.offset is None:
            raise LookupError(f"{self.path} holds only the digest of this tensor")
        return numpy.fromfile(self.path, dtype=self.dtype, count=math.prod(self.shape), offset=self.offset)


@dataclass(frozen=True)
class InMemory(Stored):
    """A tensor that was computed outside the ranks, in the form that ``parity`` compares."""

    values: Any = field(compare=False, repr=False)

    @classmethod
    def of(cls, values: Any) -> InMemory:
        digest = hashlib.sha256(values.tobytes()).hexdigest()
        flat = values.ravel()
        return cls("", 0, values.shape, values.dtype.name, digest, math.sqrt(flat.dot(flat)), values)

    def load(self) -> Any:
        return self.values
