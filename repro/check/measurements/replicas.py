"""Which ranks hold one model between them, and which of their tensors are copies of each other.

The world size is not the number of replicas: under tensor or pipeline parallelism, several ranks work on the same
samples. All of this is read from the first steps: who exchanged activations with whom, who had the same samples, and
who held the same weights or got the same gradient. The strategy's name plays no part.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ...core.events.data import BatchDrawn
from ...core.events.model import OutsiderCalled, Wrapped
from ...core.events.sharding import Embedding, Exchanged, Sharded, Sliced
from ...core.trace import Stored
from ..evidence import Evidence, derived
from ..windows import Window

_FIRST_STEPS = 3  # a gradient may be zero at the first, as that of LoRA's first matrix is
SEQUENCE = 3  # dimensions of activations that have one: samples, positions and features
_SHARD = "\0"  # parts a name from the number of its shard, in a label
_TIED = f"{_SHARD}tied"  # ends the label of what has several names

# Ranks are given by their positions among the evidence's traces.
Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Replicas:
    """Each of the ``models`` is the ranks that hold one model. Each of the ``readers`` is those that share samples.

    The two differ where ranks with the same weights cut each sample between them, as in context parallelism.

    Tensors with one label are copies. ``labels`` has, for each rank, those that are not the tensor's own name.
    """

    models: Groups
    readers: Groups
    labels: tuple[Mapping[str, str], ...]
    stages: Mapping[int, int] = dataclasses.field(default_factory=dict)

    @property
    def pipeline(self) -> bool:
        return bool(self.stages)

    @functools.cached_property
    def split(self) -> bool:
        """Whether some ranks hold other tensors than others, apart from the shards of FSDP and ZeRO."""
        return any(self.labels)

    def label(self, position: int, name: str) -> str:
        return self.labels[position].get(name, name)

    def column(self, position: int, name: str) -> str:
        """Under which it is added up with the other ranks' tensors: its name, unless it has several."""
        return self.label(position, name) if self.label(position, name).endswith(_TIED) else name

    @functools.cached_property
    def model_of(self) -> dict[int, int]:
        return {position: number for number, ranks in enumerate(self.models) for position in ranks}


def name_in(label: str) -> str:
    return label.partition(_SHARD)[0]


def _grouped(count: int, keys: Iterable[tuple[int, Hashable]]) -> Groups:
    """Two ranks are in one group if they share a key, or are joined by ranks that do."""
    leaders = list(range(count))
    holders: dict[Hashable, int] = {}

    def leader(position: int) -> int:
        while leaders[position] != position:
            leaders[position] = position = leaders[leaders[position]]
        return position

    for position, key in keys:
        leaders[leader(position)] = leader(holders.setdefault(key, position))
    groups = defaultdict(list)
    for position in range(count):
        groups[leader(position)].append(position)
    return tuple(map(tuple, groups.values()))


def _keys_of(groups: Groups) -> list[tuple[int, Hashable]]:
    return [(position, ranks) for ranks in groups for position in ranks]


@derived
def unreadable(evidence: Evidence) -> frozenset[str]:
    """The names whose values at a step are flat pieces, which say nothing about copies."""
    names = {name for sharded in evidence.of(Sharded) if not sharded.copy for name in sharded.parameters}
    return frozenset(names.union(*{window.began.pieces for window in evidence.windows}))


def weights_before(evidence: Evidence, window: Window) -> Mapping[str, Stored]:
    """As the model computed with them."""
    hidden = unreadable(evidence)
    if window.began.pieces and not window.backwards:  # ZeRO gathers them only after its last group's step
        return {}
    if not hidden:
        return window.step.before
    weights = {name: window.step.before[name] for name in window.step.before if name not in hidden}
    return weights | dict(window.backwards[0].weights if window.backwards else {})


@dataclass(frozen=True)
class _Start:
    """One rank in its first steps. ``gradients`` has the digests of those that are not zero, each with its step."""

    weights: Mapping[str, Stored]
    gradients: Mapping[str, set[tuple[int, str]]]
    own: tuple[str, ...]
    inputs: tuple[str, ...]
    batches: tuple[tuple[str, ...], ...]
    has_a_loss: bool


def _start(evidence: Evidence, position: int) -> _Start:
    taken = [window for window in evidence.on_rank(position) if not window.step.skipped][:_FIRST_STEPS]
    gradients, own, inputs, has_a_loss = defaultdict(set), [], [], False
    for window in taken:
        for name, gradient in window.step.gradients.items():
            if gradient and gradient.norm:
                gradients[name].add((window.number, gradient.digest))
        for backward in window.backwards:
            own += [gradient.digest for gradient in backward.own.values()]
            inputs += [seen.digest for seen in backward.feed.inputs[:1] if seen.digest]
            has_a_loss |= bool(backward.loss.terms)
    rows = [batch.rows for batch in evidence.traces[position].of(BatchDrawn) if batch.rows][:_FIRST_STEPS]
    weights = weights_before(evidence, evidence.steps[0][position])
    return _Start(weights, gradients, tuple(own), tuple(inputs), tuple(rows), has_a_loss)


def _pipelines(evidence: Evidence, starts: Sequence[_Start]) -> Groups | None:
    """Ranks that send each other activations are stages, unless they train one model, as in ring attention."""
    keys: list[tuple[int, Hashable]] = []
    for position, rank in enumerate(evidence.job.ranks):
        for sent in evidence.traces[position].of(Exchanged):
            if sent.peer is not None:
                keys.append((position, frozenset((rank.number, sent.peer))))
    chains = _grouped(len(starts), keys)
    first, *others = (starts[position] for position in chains[0])
    for other in others:
        shared = [name for name in first.gradients if first.gradients[name] & other.gradients.get(name, set())]
        digests = [{name: held.digest for name, held in each.weights.items()} for each in (first, other)]
        if len(shared) * 2 <= len(first.gradients) and (
            first.has_a_loss != other.has_a_loss or digests[0] != digests[1]
        ):
            return chains
    return None


@derived
def peers(evidence: Evidence) -> list[dict[str, tuple[int, ...]]]:
    """For each rank and each parameter that DDP or FSDP2 syncs there: the ranks over which it does."""
    found = []
    for trace in evidence.traces:
        claimed = {name: each.peers for each in trace.of(Sharded) if each.peers for name in each.parameters}
        for wrap in trace.of(Wrapped):
            claimed |= dict.fromkeys(set(wrap.parameters) - set(wrap.ignored), wrap.peers)
        found.append(claimed)
    return found


class _Labeller:
    def __init__(self, evidence: Evidence, starts: Sequence[_Start], stages: Mapping[int, int]) -> None:
        self._starts, self._stages, self._world = starts, stages, evidence.world
        self._peers = peers(evidence)
        self._positions = {rank.number: position for position, rank in enumerate(evidence.job.ranks)}
        self._slices = [{each.parameter: each.position for each in trace.of(Sliced)} for trace in evidence.traces]
        self._outsiders = {name for call in evidence.of(OutsiderCalled) for name in call.parameters}
        collectives = [each for each in evidence.of(Exchanged) if each.peer is None]
        self._any_exchange = bool(collectives)
        self._by_hand = any(not each.by_dtensor for each in collectives)
        self._routes = any("all_to_all" in each.collective and not each.by_dtensor for each in collectives)

    def _shard(self, position: int, name: str) -> str | None:
        """Weights that start apart are shards if activations are exchanged, and otherwise copies that differ."""
        claim = self._peers[position].get(name)
        if claim and (len(claim) == self._world or not self._any_exchange):
            return None
        if not claim and (not self._by_hand or name in self._outsiders):
            return None
        weights = self._starts[self._positions.get(claim[0], position) if claim else position].weights
        layer, _, kind = name.rpartition(".")
        telling = weights.get(f"{layer}.weight") if kind == "bias" else None  # a bias often starts at zero
        return (telling or weights.get(name) or self._starts[position].weights[name]).digest

    def classes(self, name: str) -> Groups:
        """Of the ranks. Those that got the same gradient hold copies, whatever else speaks against it."""
        keys: list[tuple[int, Hashable]] = []
        for position, start in enumerate(self._starts):
            if name not in start.weights:
                keys.append((position, None))
                continue
            place = self._stages.get(position), self._slices[position].get(name)
            gradients = start.gradients.get(name, ())
            keys += [(position, (place, gradient)) for gradient in gradients]
            # Experts may start as copies of one layer.
            if not (self._routes and gradients and name not in self._peers[position]):
                keys.append((position, (place, self._shard(position, name))))
        return _grouped(len(self._starts), keys)


def _tie_across_stages(evidence: Evidence, starts: Sequence[_Start], labels: Sequence[dict[str, str]]) -> None:
    """Weights that start alike are tied if they get the same gradient, or if they are a table of embeddings.

    Any others may only have come from the same seed.
    """
    firsts: dict[Hashable, str] = {}
    trained = []
    for position, start in enumerate(starts):
        tables = {table.parameter for table in evidence.traces[position].of(Embedding)}
        for name in sorted(start.gradients.keys() & start.weights.keys()):
            weight, label = start.weights[name], labels[position].get(name, name)
            trained.append((position, name, weight.digest))
            labels[position][name] = firsts.setdefault((weight.digest, min(start.gradients[name])), label)
            if name in tables and weight.norm:
                firsts.setdefault(weight.digest, label)
    names = defaultdict(set)
    for position, name, digest in trained:
        labels[position][name] = firsts.get(digest, labels[position][name])
        names[labels[position][name]].add(name)
    for position, name, _ in trained:
        if len(names[labels[position][name]]) > 1:
            labels[position][name] += _TIED


def _labels(evidence: Evidence, starts: Sequence[_Start], stages: Mapping[int, int]) -> list[dict[str, str]]:
    labels: list[dict[str, str]] = [{} for _ in starts]
    if not evidence.of(Exchanged) and not evidence.of(Sliced):
        return labels
    labeller = _Labeller(evidence, starts, stages)
    for name in set().union(*(start.weights for start in starts)):
        classes = labeller.classes(name)
        for number, ranks in enumerate(classes if len(classes) > 1 else ()):
            for position in ranks:
                labels[position][name] = f"{name}{_SHARD}{number}"
    if stages:
        _tie_across_stages(evidence, starts, labels)
    return labels


@derived
def replicas(evidence: Evidence) -> Replicas:
    count = len(evidence.traces)
    each_alone = tuple((position,) for position in range(count))
    exchanges = evidence.of(Exchanged)
    if not evidence.steps or (not exchanges and not evidence.of(Sliced)):
        return Replicas(each_alone, each_alone, ({},) * count)
    starts = [_start(evidence, position) for position in range(count)]
    chains = _pipelines(evidence, starts)
    stages = {position: stage for chain in chains or () for stage, position in enumerate(chain)}
    labels = _labels(evidence, starts, stages)
    same_samples: list[tuple[int, Hashable]] = []
    for position, start in enumerate(starts):
        same_samples += [(position, seen) for seen in (start.inputs, start.batches) if seen]
    # Ranks that only route tokens to each other's experts should each have samples of their own.
    cut_layers = any(each.peer is None and "all_to_all" not in each.collective for each in exchanges)
    merged = same_samples if any(labels) and (cut_layers or not exchanges) else []
    models = _grouped(count, [*_keys_of(chains or ()), *merged])
    cut_samples = any(each.dimensions >= SEQUENCE or each.peer is not None for each in exchanges)
    cut_samples |= len({start.inputs for start in starts}) > len({start.batches for start in starts})
    differ = len({start.own for start in starts}) == count  # or they only repeat each other's work
    readers = _grouped(count, [*_keys_of(models), *(same_samples if cut_samples and differ else ())])
    return Replicas(models, readers, tuple(labels), stages)


@derived
def one_rank_of_each(evidence: Evidence) -> Evidence:
    """The first rank of each group of readers, as if they were the whole job. Each should have samples of its own."""
    kept = [ranks[0] for ranks in replicas(evidence).readers]
    if len(kept) == len(evidence.traces):
        return evidence
    steps = []
    for windows in evidence.steps:
        steps.append(tuple(dataclasses.replace(windows[old], position=new) for new, old in enumerate(kept)))
    job = dataclasses.replace(evidence.job, ranks=tuple(evidence.job.ranks[position] for position in kept))
    traces = tuple(evidence.traces[position] for position in kept)
    return Evidence(job, traces, tuple(steps), len(kept), evidence.private)
