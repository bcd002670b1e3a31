"""Whether the model is fed different samples on each rank, in the watched steps. This needs no DataLoader."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from ....catalogue.entries.data import unsharded_data
from ....core.events.backward import BackwardRan
from ....core.events.samples import Evaluated, ShareRead
from ....core.trace import Trace
from ...evidence import Evidence
from ...finding import Doubt, Finding, Gap
from ...rule import Found, RuleGroup, rule
from ...windows import Window
from .loaders import Epoch, advice_for, passes, repeats_on_purpose, training_epochs

_FEWEST_BATCHES = 3  # a warm-up, or a dummy batch, may be the same everywhere
# Random labels of two classes take some 16 rows to rise and fall this often, and ranks do not share those by chance.
_FEWEST_TURNS = 4
_OWN_STREAM = (
    "Add the rank to the seed that the batches are drawn from, as in torch.manual_seed(seed + rank), or to that of "
    "the numpy or random generator. If they are read in order, give each rank its own slice, as a DistributedSampler "
    "would."
)
_OWN_DRAWS = (
    "If the samples are drawn, augmented or generated at random, add the rank to the seed of that, as in "
    "torch.manual_seed(seed + rank)."
)


def _inputs(window: Window) -> tuple[str, ...]:
    """Where the model takes its own slice of the rows, its first layer shows which."""
    digests = []
    for backward in window.micro_batches:
        feed = backward.feed
        digests += [seen.digest for seen in feed.inputs if seen.digest]
        if feed.first_layer and feed.first_layer.rows < feed.rows:
            digests.append(feed.first_layer.digest)
    return tuple(digests)


def _own_gradients(window: Window) -> tuple[str, ...]:
    """Without those that are zero, as they may be for any samples."""
    return tuple(own.digest for backward in window.micro_batches for own in backward.own.values() if own.norm)


def _always_alike(evidence: Evidence, digests: Callable[[Window], tuple[str, ...]]) -> tuple[list[int], int]:
    """Ranks, by index, that have equal digests in every step, and how many different digests those were."""
    groups, seen = [list(range(len(evidence.traces)))], set()
    for windows in evidence.steps:
        parted = defaultdict(list)
        for number, group in enumerate(groups):
            for index in group:
                parted[number, digests(windows[index])].append(index)
        groups = [group for group in parted.values() if len(group) > 1]
        if not groups:
            return [], 0
        seen.add(digests(windows[groups[0][0]]))
    return groups[0], len(seen - {()})


def _cause(evidence: Evidence, pair: list[int], backward: BackwardRan) -> tuple[str, str | None, str]:
    """What the loader gave these two ranks, its line, and the advice."""
    # After a model has generated in eval mode, a backward does not know its loader.
    loader = backward.feed.loader or next((share.loader for share in evidence.traces[pair[0]].of(ShareRead)), 0)
    epochs = [epoch for index in pair for epoch in passes(evidence)[index].get(loader, [])[:1] if epoch.batches]
    if len(epochs) < len(pair):
        return "gives each rank the same batches", backward.feed.location or backward.location, _OWN_STREAM
    began, (ours, theirs) = epochs[0].began, (epoch.batches[0] for epoch in epochs)
    if ours.rows != theirs.rows:
        detail = "gives the ranks different batches, but what their models are fed is the same"
    elif ours.indices != theirs.indices:
        detail = "is asked for different indices on each rank, but what their models are fed is the same"
    elif not began.iterable and repeats_on_purpose(epochs):
        detail = "repeats samples on purpose, and the ranks make the same input of their copies"
    else:
        return "gives each rank the same batches", began.location, advice_for(began, same_order=True)
    return detail, began.location, _OWN_DRAWS


def _in_the_same_step(evidence: Evidence) -> Finding | None:
    alike, kinds = _always_alike(evidence, _own_gradients)
    if not kinds:  # dropout makes the gradients differ
        alike, kinds = _always_alike(evidence, _inputs)
        if kinds < 2:  # a constant input, such as a grid of coordinates, is no sample
            return None
    first = next(window for window in evidence.on_rank(alike[0]) if window.micro_batches)
    one, other = (evidence.job.ranks[index].number for index in alike[:2])
    summary = f"ranks {one} and {other} train on the same samples from optimizer step {first.number}"
    detail, line, advice = _cause(evidence, alike[:2], first.micro_batches[0])
    return Finding(unsharded_data.BUG, summary, detail, line, first.number, advice=advice)


def _turns(trace: Trace) -> dict[str, int]:
    """When each batch was trained on. One that comes again, as a constant or a small pool's does, is left out."""
    digests = [backward.feed.inputs[0].digest if backward.feed.inputs else "" for backward in trace.of(BackwardRan)]
    digests = [digest for digest, _ in itertools.groupby(digests)]  # a batch may have several backwards
    counts = Counter(digests)
    return {digest: turn for turn, digest in enumerate(digests) if digest and counts[digest] == 1}


def _in_a_later_step(evidence: Evidence) -> Finding | None:
    """The ranks read one stream, of which a leader has used up more, as rank 0 does when it alone evaluates."""
    turns = list(map(_turns, evidence.traces))
    evaluated = [{seen.digest for seen in trace.of(Evaluated)} for trace in evidence.traces]
    earliest: dict[str, int] = {}
    for digest, turn in itertools.chain.from_iterable(of_rank.items() for of_rank in turns):
        earliest[digest] = min(turn, earliest.get(digest, turn))
    trainers: dict[str, int] = {}
    evaluators: dict[str, int] = {}
    for index, trained in enumerate(turns):
        # Where data is dealt anew in each epoch, every rank has batches that another had first. A leader has none.
        if all(earliest[digest] == turn for digest, turn in trained.items()):
            trainers.update(dict.fromkeys(trained, index))
            if len(evaluated[index].intersection(trained)) < _FEWEST_BATCHES:  # or it evaluates all the data
                evaluators.update(dict.fromkeys(evaluated[index], index))
    leaders = trainers | evaluators  # by batch
    for index, trained in enumerate(turns):
        late: Counter[int] = Counter()
        for digest in trained.keys() & leaders.keys():
            had_before = turns[leaders[digest]].get(digest, -1) < trained[digest]
            late[leaders[digest]] += had_before and digest not in evaluated[index]
        for leader, count in late.items():
            if count >= _FEWEST_BATCHES:
                ahead, behind = evidence.job.ranks[leader].number, evidence.job.ranks[index].number
                summary = f"rank {behind} trains on the batches of rank {ahead}, only later ({count} of those watched)"
                line = evidence.traces[0].of(BackwardRan)[0].feed.location
                detail = "is fed from one stream of batches on both ranks"
                return Finding(unsharded_data.BUG, summary, detail, line, 1, advice=_OWN_STREAM)
    return None


def _varies_like_data(values: Sequence[str]) -> bool:
    """Unlike a constant, a counter or labels that take turns, which ranks have in common whatever their samples."""
    numbers = list(map(float, values))
    falls = sum(later < earlier for earlier, later in itertools.pairwise(numbers))
    rises = sum(later > earlier for earlier, later in itertools.pairwise(numbers))
    if min(falls, rises) < _FEWEST_TURNS:
        return False
    return not any(values[period:] == values[:-period] for period in range(1, len(values) // 2 + 1))


def _partly_alike(evidence: Evidence, epochs: Sequence[Epoch]) -> Gap | None:
    """A stream has no indices, and random augmentation makes equal samples look different. It spares their labels."""
    seen: dict[tuple[int, tuple[str, ...]], int] = {}
    count = min(len(epoch.batches) for epoch in epochs)
    for rank, epoch in zip(evidence.job.ranks, epochs):
        # A row's fingerprint has one number for each tensor of the batch.
        rows = [row.split() for batch in epoch.batches[:count] for row in batch.rows]
        for position, values in enumerate(zip(*rows), start=1):
            first = seen.setdefault((position, values), rank.number)
            if first != rank.number and _varies_like_data(values):
                return Gap(
                    f"whether ranks {first} and {rank.number} train on the same samples: tensor {position} of their "
                    f"batches is equal in all {len(rows)} rows that were watched, as when both read one stream and "
                    "augment it at random. Give each rank its own part of the stream, or its own seed",
                    Doubt.SAMPLES_UNKNOWN,
                )
    return None


@rule(RuleGroup.DATA)
def same_batches(evidence: Evidence) -> Iterator[Found]:
    finding = _in_the_same_step(evidence)
    streams = [epochs for epochs in training_epochs(evidence) if epochs[0].began.iterable]
    if not finding and len(streams) == len(training_epochs(evidence)):
        finding = _in_a_later_step(evidence)  # of a loader with indices, the shares show more
    if finding:
        yield finding
    elif streams and (gap := _partly_alike(evidence, streams[0])):
        yield gap
