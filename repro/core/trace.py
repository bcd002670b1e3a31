"""What one process did, step by step, in files that need no torch to read.

A trace is ``NAME.trace``, its records pickled one after another, and ``NAME.bin``, the raw values of its tensors.
Both only grow, so a rank that is killed leaves every step that it finished.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib
import io
import json
import pickle
from dataclasses import dataclass, field, is_dataclass
from enum import Enum
from pathlib import Path
from typing import IO, Any, Mapping, TypeVar

from .events import Event
from .sketches import Sketches
from .stored import Stored as Stored

_Kind = TypeVar("_Kind", bound=Event)
# In a user's ranks the package has another name than in the process that reads their traces.
_PACKAGE = __name__.partition(".")[0]
_import = functools.lru_cache(maxsize=None)(importlib.import_module)
_PROTOCOL = 4  # the two may be different Pythons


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
class Moment:
    """``step`` is the number of optimizer steps that came before the event."""

    step: int
    event: Event


@dataclass(frozen=True)
class Trace:
    steps: tuple[Step, ...] = ()
    moments: tuple[Moment, ...] = ()

    def of(self, kind: type[_Kind], step: int | None = None) -> list[_Kind]:
        """The events of this kind: all, or those that came after ``step`` optimizer steps and before the next."""
        return [event for before, event in self.with_steps(kind) if step in (None, before)]

    def with_steps(self, kind: type[_Kind]) -> list[tuple[int, _Kind]]:
        """Each event of this kind, with the number of steps before it. A long trace is searched only once for each."""
        found: dict[type, Any] = vars(self).setdefault("_by_kind", {})
        if kind not in found:
            found[kind] = [(moment.step, moment.event) for moment in self.moments if isinstance(moment.event, kind)]
        return found[kind]


def _flat_values(tensor: Any) -> Any:
    import torch

    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    wide = tensor.dtype in (torch.float64, torch.int64, torch.int32)
    return tensor.to("cpu", torch.float64 if wide else torch.float32).contiguous()


def raw_bytes(values: Any) -> Any:
    """Not .numpy(): old torch beside new numpy cannot convert."""
    size = values.numel() * values.element_size()
    return (ctypes.c_char * size).from_address(values.data_ptr()) if size else b""


class TraceWriter:
    def __init__(self, folder: Path, name: str) -> None:
        self._records = open(folder / f"{name}.trace", "wb")  # noqa: SIM115
        self._values = open(folder / f"{name}.bin", "wb")  # noqa: SIM115
        self._offsets: dict[str, int] = {}
        self._layouts: dict[tuple[tuple[str, int | None], ...], tuple[int, bytes]] = {}  # offset, digest
        self.steps = 0

    def store(self, tensor: Any, keep_values: bool = True) -> Stored:
        """Record a torch tensor as it is now. Equal values are written once."""
        values = _flat_values(tensor)
        raw = raw_bytes(values)
        digest = hashlib.sha256(raw).hexdigest()[:32]
        if keep_values and digest not in self._offsets:
            self._offsets[digest] = self._values.tell()
            self._values.write(raw)
            self._values.flush()
        dtype = f"float{8 * values.element_size()}"
        norm = float(values.norm()) if values.numel() else 0.0
        return Stored(self._values.name, self._offsets.get(digest), tuple(values.shape), dtype, digest, norm)

    def store_many(self, widths: Mapping[str, int | None], values: Any, norms: Any, finite: bool) -> Sketches:
        """Record flat tensors that lie end to end in ``values``. Their ``norms`` are in float64."""
        layout = tuple(widths.items())
        if layout not in self._layouts:
            line = json.dumps(layout).encode() + b"\n"
            self._layouts[layout] = self._values.tell(), hashlib.sha256(line).digest()
            self._values.write(line)
        layout_at, of_layout = self._layouts[layout]
        raw = bytes(raw_bytes(norms)) + bytes(raw_bytes(values))
        digest = hashlib.sha256(of_layout + raw).hexdigest()[:32]
        if digest not in self._offsets:
            self._offsets[digest] = self._values.tell()
            self._values.write(raw)
        self._values.flush()
        place = layout_at, self._offsets[digest], len(raw)
        return Sketches(self._values.name, *place, len(norms), f"float{8 * values.element_size()}", digest, finite)

    def write(self, record: Step | Event) -> None:
        self._records.write(encode(record))
        self._records.flush()
        self.steps += isinstance(record, Step)

    def close(self) -> None:
        self._records.close()
        self._values.close()


@functools.lru_cache(maxsize=None)
def _is_plain_data(kind: type) -> bool:
    ours = kind.__module__.startswith(f"{_PACKAGE}.")
    return ours and (is_dataclass(kind) or isinstance(kind, type(Enum)))


class _RecordPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Called for all but Python's own plain types."""
        if isinstance(value, Stored):  # without its path, because a trace is copied to other folders and nodes
            return Stored, (value.offset, value.shape, value.dtype, value.digest, value.norm)
        if isinstance(value, Sketches):
            return Sketches, tuple(vars(value).values())[1:]
        if not _is_plain_data(value if isinstance(value, type) else type(value)):
            raise TypeError(f"a trace cannot hold a {type(value).__name__}")
        if isinstance(value, Enum):  # Python 3.11 would pickle a call of getattr
            return type(value), (value.value,)
        return NotImplemented


class _RecordUnpickler(pickle.Unpickler):
    """Builds only this package's data, so reading the trace of a user's job runs nothing."""

    def __init__(self, file: IO[bytes], values: Path) -> None:
        super().__init__(file)
        self._values = str(values)

    def find_class(self, module: str, name: str) -> Any:
        within = module.partition(".")[2]
        kind = getattr(_import(f"{_PACKAGE}.{within}"), name) if within.startswith("core.") else None
        if not isinstance(kind, type) or not _is_plain_data(kind):
            raise TypeError(f"a trace cannot hold a {module}.{name}")
        return functools.partial(kind, self._values) if kind in (Stored, Sketches) else kind


def encode(record: Step | Event) -> bytes:
    """Whole or not at all, so that a record that cannot be pickled leaves nothing in a file."""
    whole = io.BytesIO()
    _RecordPickler(whole, _PROTOCOL).dump(record)
    return whole.getvalue()


def decode(data: bytes, kind: type[_Kind], values: Path = Path()) -> _Kind:
    """``values`` is the file that holds the event's tensors, if it has any."""
    event = _RecordUnpickler(io.BytesIO(data), values).load()
    if not isinstance(event, kind):
        raise TypeError(f"the record is a {type(event).__name__}, not a {kind.__name__}")
    return event


def read_event(path: Path, kind: type[_Kind]) -> _Kind:
    """From a file that holds this one event."""
    return decode(path.read_bytes(), kind, path.with_suffix(".bin"))


def _share_names(event: Event, seen: dict[tuple[str, ...], tuple[str, ...]]) -> Event:
    """Every step lists the same parameters again, and one copy of that list is enough."""
    for name, value in vars(event).items():
        if isinstance(value, tuple) and value and all(isinstance(item, str) for item in value):
            vars(event)[name] = seen.setdefault(value, value)
    return event


def read_trace(folder: Path, name: str) -> Trace:
    """A trace that was never started is empty, and a record that a kill cut short is left out."""
    steps: list[Step] = []
    moments = []
    names: dict[tuple[str, ...], tuple[str, ...]] = {}
    path = folder / f"{name}.trace"
    with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        while True:
            record = _RecordUnpickler(file, folder / f"{name}.bin").load()
            if isinstance(record, Step):
                steps.append(record)
            else:
                moments.append(Moment(len(steps), _share_names(record, names)))
    return Trace(tuple(steps), tuple(moments))
