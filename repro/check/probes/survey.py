"""Looks at all that a pass deals to this rank, however few of its batches were watched.

It runs after the last watched step, because reading a dataset can change it.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import random
import signal
import sys
import time
import weakref
import zlib
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator

import torch
from torch.utils.data import Subset

from ...core.events.samples import Part, PassSurveyed, Sample
from .sketch import tensors_in

BUILT = "_ddp_repro_built"  # the line that built a Subset
MOST_INDICES = 500_000  # under a second's work. Of a longer pass, two ranks' beginnings still show an overlap.
HEAD = 8  # indices or rows: two shuffles begin with as many equal ones only if they are the same
_MOST_SAMPLES = 500  # an overlap of a few percent shows in these
_READING_SECONDS = 2.0  # for samples that are slow to load: some dozens show a gross overlap
_STUCK_SECONDS = 20.0  # a dataset may wait for a queue that nobody fills any more
_VALUES_A_ROW = 4096  # enough to tell two images apart, without reading all of each
_KEYS_TRIED = 64


@dataclass
class Pass:
    """``step`` optimizer steps came before it. ``asked`` has what the sampler gave for each batch so far.

    ``rest`` is the sampler's iterator, and ``iterator`` the loader's, which must be free to end with its workers.
    """

    loader: Any
    number: int
    epoch: int
    step: int
    iterator: weakref.ref[Any]
    asked: list[Any]
    rest: Any
    cached: bool = False
    drawn: int = 0
    head: list[str] = field(default_factory=list)
    exhausted: bool = False


def fingerprints(batch: Any) -> list[str]:
    """One for each row. Padding with zeros does not change it."""
    tensors = [t for t in tensors_in(batch) if t.dim() and t.numel() and not (t.is_sparse or t.is_complex())]
    sums = []
    for tensor in tensors:
        if len(tensor) == len(tensors[0]):
            rows = tensor.detach().reshape(len(tensor), -1)
            rows = rows[:, :: 1 + rows.shape[1] // _VALUES_A_ROW].to("cpu", torch.float64)
            sums.append((rows * torch.arange(1, rows.shape[1] + 1, device="cpu").double().sin()).sum(1).tolist())
    return [" ".join(f"{value:.10g}" for value in row) for row in zip(*sums)]


def _mixed(index: int) -> int:
    """Knuth's multiplicative hash: a fixed order that has nothing to do with a stride or a block."""
    return index * 2654435761 % 2**32


def _planned(current: Pass) -> list[int]:
    """The sampler's own iterator is read to its end, since a new one might shuffle anew. The loader gets it back."""
    loader = current.loader
    try:
        batches = len(loader.batch_sampler)
    except TypeError:  # an endless sampler, whose first epoch is this rank's share
        batches = len(loader.dataset) // torch.distributed.get_world_size() // len(current.asked[0])
    batches = min(batches, MOST_INDICES // len(current.asked[0]))
    coming = list(itertools.islice(current.rest, max(0, batches - len(current.asked))))
    iterator = current.iterator()
    if iterator is not None and iterator._sampler_iter is current.rest:
        iterator._sampler_iter = itertools.chain(coming, current.rest)
    return list(map(int, itertools.chain.from_iterable((current.asked + coming)[:batches])))


def _beneath(dataset: Any, indices: list[int]) -> tuple[Any, list[int]]:
    """The whole dataset that this one is a subset of, and what these indices are there."""
    while isinstance(dataset, Subset):
        table = dataset.indices.tolist() if hasattr(dataset.indices, "tolist") else dataset.indices
        dataset, indices = dataset.dataset, [int(table[index]) for index in indices]
    return dataset, indices


def _part(dataset: Any) -> Part | None:
    if not isinstance(dataset, Subset):
        return None
    whole, members = _beneath(dataset, list(range(min(len(dataset), MOST_INDICES))))
    first = tuple(heapq.nsmallest(_MOST_SAMPLES, members, key=_mixed))
    return Part(getattr(dataset, BUILT, None), len(dataset) / len(whole), first)


def _columns(dataset: Any) -> Iterator[Any]:
    """What the dataset holds one of for each sample: paths, texts, or the beginnings of an array's rows."""
    if getattr(dataset, "_indices", None) is not None:  # Hugging Face's, after a shuffle or a split
        yield dataset._indices.column(0).to_pylist()
    for held in (dataset, *getattr(dataset, "tensors", ()), *getattr(dataset, "__dict__", {}).values()):
        if isinstance(held, (list, tuple)) and len(held) == len(dataset) and isinstance(held[0], (str, tuple)):
            yield held if isinstance(held[0], str) else [row[0] if isinstance(row[0], str) else "" for row in held]
        elif type(held).__name__ in ("Tensor", "ndarray") and held.shape[:1] == (len(dataset),):
            with contextlib.suppress(TypeError, ValueError, RuntimeError):  # not numbers
                yield held.reshape(len(held), -1)[:, :HEAD].sum(1).tolist()


def _ranking(dataset: Any) -> Callable[[int], int]:
    """By a sample's own name where it has one, because each rank may have put the samples in another order."""
    for column in _columns(dataset) if len(dataset) <= MOST_INDICES else ():
        if len(set(column[:_KEYS_TRIED])) > min(_KEYS_TRIED, len(column)) / 2:  # not the labels
            return lambda index: zlib.crc32(ascii(column[index]).encode())
    return _mixed


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    numpy = sys.modules.get("numpy")
    states = torch.get_rng_state(), random.getstate(), numpy and numpy.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        if numpy:
            numpy.random.set_state(states[2])


def _content(loader: Any, index: int) -> str:
    """From fixed seeds, so that a random augmentation is the same on every rank."""
    torch.default_generator.manual_seed(0)
    random.seed(0)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(0)
    return " ".join(fingerprints(loader.collate_fn([loader.dataset[index]])))


@contextlib.contextmanager
def _given_up_after(seconds: float) -> Iterator[None]:
    def give_up(number: int, frame: Any) -> None:
        raise TimeoutError

    previous = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def survey(current: Pass) -> PassSurveyed | None:
    """Nothing where the dataset is a stream, or cannot be read outside its workers, or by whole numbers."""
    with contextlib.suppress(Exception), _given_up_after(_STUCK_SECONDS), _random_state_kept():
        loader, planned = current.loader, _planned(current)
        whole, beneath = _beneath(loader.dataset, planned)
        asked_as, samples = dict(zip(beneath, planned)), []
        chosen = heapq.nsmallest(_MOST_SAMPLES, asked_as, key=_ranking(whole))
        deadline = time.monotonic() + _READING_SECONDS
        for index in chosen:
            samples.append(Sample(index, _content(loader, asked_as[index])))
            if time.monotonic() > deadline:
                break
        order, part = tuple(beneath[:HEAD]), _part(loader.dataset)
        return PassSurveyed(current.number, current.step, len(planned), len(asked_as), order, tuple(samples), part)
    return None
