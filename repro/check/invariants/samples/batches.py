"""Whether the ranks train on different samples. A replay would copy this mistake, so it has rules of its own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ....catalogue.entries import samples_left_out, split_differs_across_ranks, unsharded_data
from ....core.events.backward import BackwardRan
from ....core.events.data import BatchDrawn, PassBegan
from ...evidence import Evidence
from ...finding import Finding
from ...rule import Found, Topic, rule
from ...windows import Window
from .loaders import MOSTLY_DISTINCT, Epoch, TrainingLoader, advice_for, repeats, training_loaders
from .surveys import FEWEST_TELLING, MORE_THAN_CHANCE, surveyed

# Below this share of rows with the same content on two ranks, they may be the data's own duplicates.
_MORE_THAN_DUPLICATES = 0.1
_DATASET_DRAWS = (
    "The ranks ask for different indices, but the dataset draws its samples at random. Add the rank to the seed that "
    "it draws from, as in torch.manual_seed(seed + rank)."
)
_BY_WORKER = (
    "Split the stream between the workers too: in __iter__, take worker = torch.utils.data.get_worker_info() and keep "
    "[worker.id::worker.num_workers] of it. If it draws at random, seed it from worker.seed."
)


def _inputs(window: Window) -> tuple[str, ...]:
    digests = []
    for backward in window.micro_batches:
        for seen in backward.feed.inputs:
            if seen.digest:
                digests.append(seen.digest)
    return tuple(digests)


def _own_gradients(window: Window) -> list[dict[str, str]]:
    digests = []
    for backward in window.micro_batches:
        digests.append({name: gradient.digest for name, gradient in backward.own.items()})
    return digests


def _sliced_in_the_model(one: Window, other: Window) -> bool:
    """Whether the model's first layer got only this rank's slice of the rows."""
    for ours, theirs in zip(one.micro_batches, other.micro_batches):
        layer = ours.feed.first_layer
        if layer and layer != theirs.feed.first_layer and layer.rows < ours.feed.rows:
            return True
    return False


def _same_samples(one: Window, other: Window, inputs_vary: bool) -> bool:
    if any(_own_gradients(one)) and _own_gradients(one) == _own_gradients(other):
        return True
    # Dropout makes the gradients differ. A constant input, such as a grid of coordinates, is no sample.
    return inputs_vary and not _sliced_in_the_model(one, other) and _inputs(one) == _inputs(other)


def _line_and_advice(evidence: Evidence, backward: BackwardRan) -> tuple[str | None, str]:
    for began in evidence.of(PassBegan):
        if began.loader == backward.feed.loader:
            if not began.iterable and _indices_differ(evidence, began.loader):
                return began.location, _DATASET_DRAWS
            return began.location, advice_for(began, same_order=True)
    return backward.feed.location or backward.location, advice_for(None, same_order=True)


def _indices_differ(evidence: Evidence, loader: int) -> bool:
    first_rows = set()
    for trace in evidence.traces:
        first_rows.add(next((batch.rows for batch in trace.of(BatchDrawn) if batch.loader == loader), ()))
    return len(first_rows) == len(evidence.traces)


@rule(Topic.DATA)
def same_batches(evidence: Evidence) -> Iterator[Found]:
    steps, inputs = [], set()
    for windows in evidence.steps:
        if windows[0].micro_batches:
            steps.append(windows)
            inputs.add(_inputs(windows[0]))
    for a, b in itertools.combinations(range(len(evidence.traces)), 2):
        if steps and all(_same_samples(windows[a], windows[b], len(inputs) > 1) for windows in steps):
            first = steps[0][a]
            summary = f"ranks {a} and {b} train on the same samples from optimizer step {first.number}"
            line, advice = _line_and_advice(evidence, first.micro_batches[0])
            detail = "gives each rank the same batches"
            yield Finding(unsharded_data.BUG, summary, detail, line, first.number, advice=advice)
            return


def _repeats_on_purpose(epochs: Sequence[Epoch]) -> bool:
    """Samples repeat within a rank too, so the script does not mean each to be seen once."""
    repeating = any(len(set(epoch.rows)) < MOSTLY_DISTINCT * len(epoch.rows) for epoch in epochs)
    return repeating or epochs[0].began.replacement


def _shared_by_content(epochs: Sequence[Epoch]) -> int:
    """Ranks that have each shuffled or split the dataset know a sample by different indices."""
    contents = []
    for epoch in epochs:
        contents.append({row.rpartition("|")[2] for row in epoch.rows})
        if len(contents[-1]) < len(epoch.rows):  # the data has duplicates, so equal content shows nothing
            return 0
    shared = repeats(contents)
    return shared if shared >= _MORE_THAN_DUPLICATES * sum(map(len, contents)) else 0


def _shared_early(epochs: Sequence[Epoch]) -> bool:
    """Padding comes at the end of an epoch."""
    return repeats([set(epoch.rows[: len(epoch.rows) // 2]) for epoch in epochs]) > 0


def _seeds_differ(epochs: Sequence[Epoch], world: int) -> bool:
    seeds = set()
    for epoch in epochs:
        sharding = epoch.began.sharding
        if sharding.plain and sharding.shuffled and sharding.replicas == world:
            seeds.add(sharding.seed)
    return len(seeds) > 1


def _overlap(loader: TrainingLoader, epochs: Sequence[Epoch], world: int) -> Finding | None:
    first, distinct = epochs[0], [set(epoch.rows) for epoch in epochs]
    shared = max(repeats(distinct), _shared_by_content(epochs))
    # A DistributedSampler pads the last round with fewer samples than there are ranks, accelerate with a batch.
    padding = world * (1 if first.began.sharding.replicas else loader.batch_size) - 1
    if _seeds_differ(epochs, world):
        detail = "has a DistributedSampler whose seed differs between ranks, so their shards overlap"
    elif shared > padding or (shared > 1 and _shared_early(epochs)):
        detail = "does not deal each sample to one rank"
    else:
        return None
    total = sum(map(len, distinct))
    summary = f"ranks train on the same samples within one epoch ({shared} of the first {total} are repeats)"
    advice = advice_for(first.began, same_order=False)
    return Finding(unsharded_data.BUG, summary, detail, first.began.location, first.step, advice=advice)


@rule(Topic.DATA, superseded_by=(split_differs_across_ranks.BUG,))
def shards_overlap(evidence: Evidence) -> Iterator[Found]:
    seen = surveyed(evidence)
    if seen and seen.shared and (seen.parts_differ or seen.reordered):  # the survey knows the cause better
        return
    for loader in training_loaders(evidence):
        for epochs in zip(*loader.epochs):
            if _repeats_on_purpose(epochs):
                break
            finding = _overlap(loader, epochs, evidence.world)
            if finding:
                yield finding
                return


@rule(Topic.DATA)
def too_many_shards(evidence: Evidence) -> Iterator[Found]:
    for loader in training_loaders(evidence):
        first = loader.epochs[0][0]
        shards = first.began.sharding.replicas * first.began.dealt
        if first.began.sharding.plain and shards > evidence.world:
            summary = f"an epoch trains on only {evidence.world / shards:.0%} of the samples"
            detail = f"has its samples split into {shards} shards, for {evidence.world} ranks"
            advice = "Leave the DistributedSampler's num_replicas at its default."
            if first.began.dealt > 1:
                advice = "Drop the DistributedSampler: accelerator.prepare already splits the loader."
            yield Finding(samples_left_out.BUG, summary, detail, first.began.location, first.step, advice=advice)


def _workers_share_rows(batches: Sequence[tuple[str, ...]], workers: int) -> bool:
    """As where each shuffles the whole stream in its own way. The workers take turns."""
    distinct, duplicates = [], 0
    for worker in range(workers):
        rows = list(itertools.chain.from_iterable(batches[worker::workers]))
        distinct.append(set(rows))
        duplicates += len(rows) - len(distinct[-1])
    return repeats(distinct) >= FEWEST_TELLING + MORE_THAN_CHANCE * (workers - 1) * duplicates


@rule(Topic.DATA)
def workers_repeat_each_other(evidence: Evidence) -> Iterator[Found]:
    for loader in training_loaders(evidence):
        first, batches = loader.epochs[0][0], loader.batches
        workers = first.began.workers
        if 1 < workers < len(batches) and batches[0] == batches[1] != batches[workers]:
            summary = f"each batch comes {workers} times, once from each DataLoader worker"
        elif workers > 1 and _workers_share_rows(batches[: len(first.rows) // max(1, loader.batch_size)], workers):
            summary = "the DataLoader's workers yield the same samples"
        else:
            continue
        detail = "has workers that each read the rank's whole stream"
        yield Finding(unsharded_data.BUG, summary, detail, first.began.location, first.step, advice=_BY_WORKER)
