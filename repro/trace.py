"""What one process did, step by step, in files that need no torch to read.

A trace is ``NAME.jsonl``, one record a line, and ``NAME.bin``, the raw values of its tensors. Both only
grow, so a rank that is killed leaves every step that it finished.
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping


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
class Step:
    """One optimizer step.

    ``gradients`` are unscaled, cover the parameters of the optimizer that stepped, and are ``None`` where
    missing. ``before`` and ``after`` cover every known parameter. A reference may give ``norms``, the sum
    of each parameter's per-micro-batch gradient norms. ``skipped`` steps are those a gradient scaler dropped.
    """

    gradients: Mapping[str, Stored | None]
    before: Mapping[str, Stored] = field(default_factory=dict)
    after: Mapping[str, Stored] = field(default_factory=dict)
    norms: Mapping[str, float] = field(default_factory=dict)
    optimizer: int = 0
    learning_rates: tuple[float, ...] = ()
    loss_scale: float = 1.0
    skipped: bool = False


@dataclass(frozen=True)
class Event:
    """Anything else worth recording. ``step`` is the number of optimizer steps that came before it."""

    kind: str
    step: int
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Trace:
    steps: tuple[Step, ...] = ()
    events: tuple[Event, ...] = ()

    def of_kind(self, kind: str) -> list[Event]:
        return [event for event in self.events if event.kind == kind]


def _flat_values(tensor: Any) -> Any:
    import torch

    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    wide = tensor.dtype in (torch.float64, torch.int64, torch.int32)
    return tensor.to("cpu", torch.float64 if wide else torch.float32).contiguous()


class TraceWriter:
    def __init__(self, folder: Path, name: str) -> None:
        self._records = open(folder / f"{name}.jsonl", "w", encoding="utf-8")  # noqa: SIM115
        self._values = open(folder / f"{name}.bin", "wb")  # noqa: SIM115
        self._offsets: dict[str, int] = {}
        self.steps = 0

    def store(self, tensor: Any, keep_values: bool = True) -> Stored:
        """Record a torch tensor as it is now. Equal values are written once."""
        values = _flat_values(tensor)
        size = values.numel() * values.element_size()
        # Not .numpy(): old torch beside new numpy cannot convert.
        raw = (ctypes.c_char * size).from_address(values.data_ptr()) if size else b""
        digest = hashlib.sha256(raw).hexdigest()[:32]
        if keep_values and digest not in self._offsets:
            self._offsets[digest] = self._values.tell()
            self._values.write(raw)
            self._values.flush()
        dtype = f"float{8 * values.element_size()}"
        norm = float(values.norm()) if size else 0.0
        return Stored(self._values.name, self._offsets.get(digest), tuple(values.shape), dtype, digest, norm)

    def step(self, step: Step) -> None:
        self._write({"step": vars(step)})
        self.steps += 1

    def event(self, kind: str, **values: Any) -> None:
        """Values are JSON's types and ``Stored``, nested freely."""
        self._write({"event": vars(Event(kind, self.steps, values))})

    def _write(self, record: Mapping[str, Any]) -> None:
        self._records.write(json.dumps(record, default=_encode) + "\n")
        self._records.flush()

    def close(self) -> None:
        self._records.close()
        self._values.close()


def _encode(value: object) -> object:
    if isinstance(value, Stored):
        return {"@": [value.offset, value.shape, value.dtype, value.digest, value.norm]}
    raise TypeError(f"a trace cannot hold a {type(value).__name__}")


def read_trace(folder: Path, name: str) -> Trace:
    """A trace that was never started is empty, and a record that a kill cut short is left out."""
    records = folder / f"{name}.jsonl"
    if not records.exists():
        return Trace()
    path = str(folder / f"{name}.bin")

    def decode(entry: dict[str, Any]) -> object:
        if "@" not in entry:
            return entry
        offset, shape, dtype, digest, norm = entry["@"]
        return Stored(path, offset, tuple(shape), dtype, digest, norm)

    steps, events = [], []
    for line in records.read_text(encoding="utf-8").split("\n")[:-1]:
        record = json.loads(line, object_hook=decode)
        if "step" in record:
            steps.append(Step(**{**record["step"], "learning_rates": tuple(record["step"]["learning_rates"])}))
        else:
            events.append(Event(**record["event"]))
    return Trace(tuple(steps), tuple(events))
