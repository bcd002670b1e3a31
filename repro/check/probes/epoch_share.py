"""Reads this rank's whole share of an epoch, however few of its batches were watched.

The sampler gives all the indices, and some hundreds of the samples are loaded and fingerprinted. That happens after
the last watched step, because reading a dataset can change it.
"""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
import random
import signal
import sys
import time
import weakref
import zlib
from dataclasses import dataclass
from typing import Any, Callable, Iterator

import torch
from torch.utils.data import Subset, TensorDataset

from ...core.events.data import PassBegan
from ...core.events.samples import Part, Sample, ShareRead
from .samplers import Told
from .sketch import tensors_in

BUILT = "_ddp_repro_built"  # the line that built a Subset
MOST_INDICES = 500_000  # under a second's work. Of a longer pass, two ranks' beginnings still show an overlap.
HEAD = 8  # indices: two shuffles begin with as many equal ones only if they are the same
_MOST_SAMPLES = 500  # an overlap of a few percent shows in these
_SPOT_CHECKS = 16  # samples: another order or other labels show in these, and so does a random flip
_READING_SECONDS = 2.0  # for samples that are slow to load: some dozens show a gross overlap
_STUCK_SECONDS = 20.0  # a dataset may wait for a queue that nobody fills any more
_VALUES_A_ROW = 4096  # enough to tell two images apart, without reading all of each
_KEYS_TRIED = 64  # enough to tell a column of names from one of labels


@dataclass
class Pass:
    """One pass over a loader. ``asked`` has what the sampler gave for each batch so far, and ``drawn`` counts batches.

    ``rest`` is the sampler's iterator, and ``iterator`` the loader's, which must be free to end with its workers.
    ``first_batch`` returns a tensor of that batch for as long as the script holds on to it.
    """

    loader: Any
    began: PassBegan
    epoch: int
    step: int
    iterator: weakref.ref[Any]
    asked: list[Any]
    rest: Any
    told: tuple[Told, ...]
    drawn: int = 0
    exhausted: bool = False
    first_rows: tuple[str, ...] = ()
    first_batch: Callable[[], Any] = type(None)

    @property
    def head(self) -> list[str]:
        """The first indices."""
        head: list[str] = []
        for batch in self.asked[:HEAD]:
            head += indices_in(batch[: HEAD - len(head)] if isinstance(batch, list) else batch)
        return head

    @property
    def ran_through(self) -> bool:
        return self.drawn > 1 and (self.exhausted or self.drawn == self.began.length)

    @property
    def needs_an_epoch(self) -> bool:
        """Whether a sampler has ``set_epoch``, and does not read in order."""
        head = self.head if self.told else []
        return head != sorted(head, key=lambda index: (len(index), index))


def indices_in(batch: Any) -> tuple[str, ...]:
    """Of what a sampler gave for one batch. A stream's sampler gives only ``None``."""
    return tuple(str(index) for index in (batch if isinstance(batch, list) else [batch]) if index is not None)


@functools.lru_cache(maxsize=64)
def _weights(width: int) -> Any:
    return torch.arange(1, width + 1, device="cpu").double().sin()


def fingerprints(batch: Any) -> list[str]:
    """One for each row. Padding with zeros does not change it."""
    tensors = [t for t in tensors_in(batch) if t.dim() and t.numel() and not (t.is_sparse or t.is_complex())]
    sums = []
    for tensor in tensors:
        if tensor.shape[0] == tensors[0].shape[0]:
            rows = tensor.detach().reshape(tensor.shape[0], -1)
            if rows.shape[1] >= _VALUES_A_ROW:
                rows = rows[:, :: 1 + rows.shape[1] // _VALUES_A_ROW]
            sums.append((rows.to("cpu", torch.float64) * _weights(rows.shape[1])).sum(1).tolist())
    return [" ".join([f"{value:.10g}" for value in row]) for row in zip(*sums)]


def _mixed(index: int) -> int:
    """Knuth's multiplicative hash: a fixed order that has nothing to do with a stride or a block."""
    return index * 2654435761 % 2**32


def _planned(current: Pass) -> list[int]:
    """The indices of the pass, but for its last batch, which a sampler may fill up with samples of other ranks.

    The sampler's own iterator is read to its end, since a new one might shuffle anew. The loader gets it back.
    """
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
    return list(map(int, itertools.chain.from_iterable((current.asked + coming)[: batches - 1])))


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
    tensors = dataset.tensors if isinstance(dataset, TensorDataset) else ()
    for held in (dataset, *tensors, *getattr(dataset, "__dict__", {}).values()):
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
    on_the_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None  # asking would initialise it
    try:
        yield
    finally:
        if on_the_gpu is not None:
            torch.cuda.set_rng_state(on_the_gpu)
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


def read_share(current: Pass) -> ShareRead | None:
    """Nothing where the dataset is a stream, or cannot be read outside its workers, or by whole numbers."""
    with contextlib.suppress(Exception), _given_up_after(_STUCK_SECONDS), _random_state_kept():
        loader, planned = current.loader, _planned(current)
        whole, beneath = _beneath(loader.dataset, planned)
        asked_as, samples = dict(zip(beneath, planned)), []
        chosen = heapq.nsmallest(_MOST_SAMPLES, asked_as, key=_ranking(whole))
        deadline = time.monotonic() + _READING_SECONDS
        for index in chosen:
            samples.append(Sample(str(index), _content(loader, asked_as[index])))
            if time.monotonic() > deadline:
                break
        order, part = tuple(beneath[:HEAD]), _part(loader.dataset)
        return ShareRead(current.began.loader, current.step, len(planned), len(asked_as), order, tuple(samples), part)
    return None


def read_some(loader: Any) -> tuple[str, ...]:
    """Samples from all over the dataset. Nothing for a stream, or where fixed seeds do not make them repeat."""
    with contextlib.suppress(Exception), _given_up_after(_STUCK_SECONDS), _random_state_kept():
        size = len(loader.dataset)
        indices = range(0, size, -(-size // _SPOT_CHECKS))
        once, twice = (tuple(_content(loader, index) for index in indices) for _ in range(2))
        return once if once == twice else ()
    return ()
