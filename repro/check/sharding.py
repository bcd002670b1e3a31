"""Whether the ranks train on different samples. A replay would copy this mistake, so it has a check of its own."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ..trace import Trace
from .evidence import Backward, Evidence, Window
from .finding import Ledger


def _whole(backward: Backward, rows: int) -> bool:
    """Whether the model's first layer got all the rows, and not this rank's slice of them."""
    return not backward.first_layer or backward.first_layer["rows"] >= rows


def _inputs(window: Window) -> list[str]:
    return [seen["digest"] for backward in window.micro_batches for seen in backward.inputs if seen["digest"]]


def _same_samples(one: Window, other: Window, varying: bool) -> bool:
    own = [[{n: g.digest for n, g in b.own.items()} for b in window.micro_batches] for window in (one, other)]
    if own[0] == own[1]:
        return True
    # Dropout makes the gradients differ. A constant input, such as a grid of coordinates, is no sample.
    pairs = [(a, b) for a, b in zip(one.micro_batches, other.micro_batches) if a.inputs]
    whole = all(a.first_layer == b.first_layer or _whole(a, a.inputs[0]["rows"]) for a, b in pairs)
    return varying and whole and _inputs(one) == _inputs(other)


def _training_loaders(trace: Trace) -> set[int]:
    """Those with about one backward for each batch. A script that skips the other ranks' batches has fewer."""
    batches = Counter(event.values["loader"] for event in trace.of_kind("batch"))
    backwards = [event.values for event in trace.of_kind("backward")]
    used = Counter(backward.get("loader") for backward in backwards)
    rows = {event.values["loader"]: len(event.values["rows"]) for event in reversed(trace.of_kind("batch"))}
    widest: dict[int, int] = defaultdict(int)
    for backward in backwards:
        layer = backward.get("first_layer")
        widest[backward.get("loader", 0)] = max(widest[backward.get("loader", 0)], layer["rows"] if layer else 1 << 62)
    return {n for n, count in batches.items() if used[n] >= 0.7 * count and widest[n] >= rows[n]}


def _passes(trace: Trace, loader: int) -> list[tuple[int, Mapping[str, Any], list[str]]]:
    """For each pass over the loader: the steps before it, its description, and its rows."""
    rows: dict[int, list[str]] = defaultdict(list)
    for event in trace.of_kind("batch"):
        if event.values["loader"] == loader:
            rows[event.values["epoch"]] += event.values["rows"]
    starts = [event for event in trace.of_kind("pass") if event.values["loader"] == loader]
    return [(event.step, event.values, rows[epoch]) for epoch, event in enumerate(starts, start=1)]


def _shared_by_content(seen: Sequence[Sequence[str]]) -> int:
    """Ranks that have each shuffled or split the dataset know a sample by different indices.

    Real data has some duplicates of its own, so only a large share counts, and only if no rank sees one twice.
    """
    contents = [{row.rpartition("|")[2] for row in rows} for rows in seen]
    total = sum(map(len, contents))
    shared = total - len(set().union(*contents))
    return shared if total == sum(map(len, seen)) and shared >= total / 10 else 0


def _overlap(evidence: Evidence, loader: int, ledger: Ledger) -> None:
    for same in zip(*(_passes(trace, loader) for trace in evidence.traces)):
        step, described, _ = same[0]
        seen = [rows for *_, rows in same]
        if described["replacement"] or any(len(set(rows)) < 0.95 * len(rows) for rows in seen):
            return  # samples repeat within a rank too, so the script does not mean each to be seen once
        total = sum(len(set(rows)) for rows in seen)
        shared = max(total - len(set().union(*seen)), _shared_by_content(seen))
        seeds = {d["seed"] for _, d, _ in same if d["plain"] and d["shuffled"] and d["replicas"] == evidence.world}
        # A DistributedSampler pads the last round with fewer samples than there are ranks, accelerate with a batch.
        padding = evidence.world * (1 if described["replicas"] else _batch_size(evidence.traces[0], loader)) - 1
        at_start = any(set(a[: len(a) // 2]) & set(b[: len(b) // 2]) for a, b in itertools.combinations(seen, 2))
        if shared > padding or (shared > 1 and at_start) or len(seeds) > 1:
            summary = f"ranks train on the same samples within one epoch ({shared} of the first {total} are repeats)"
            detail = "does not deal each sample to one rank"
            if len(seeds) > 1:
                detail = "has a DistributedSampler whose seed differs between ranks, so their shards overlap"
            ledger.mismatch("unsharded-data", summary, detail, described["location"], step + 1)
            return


def _batch_size(trace: Trace, loader: int) -> int:
    return max(len(event.values["rows"]) for event in trace.of_kind("batch") if event.values["loader"] == loader)


def _repeated_order(evidence: Evidence, loader: int, ledger: Ledger) -> None:
    passes = _passes(evidence.traces[0], loader)
    for (began, earlier, rows), (step, later, again) in itertools.pairwise(passes):
        finished = earlier["length"] and len(rows) > (earlier["length"] - 1) * _batch_size(evidence.traces[0], loader)
        stuck = later["plain"] and later["shuffled"] and earlier["epoch"] == later["epoch"]
        if stuck and finished and earlier["length"] > 1 and began < step and again and earlier["seed"] == later["seed"]:
            summary = f"each epoch repeats the batches of the first, from optimizer step {step + 1}"
            detail = "has a DistributedSampler that shuffles, and set_epoch is never called on it"
            ledger.mismatch("sampler-epoch-not-set", summary, detail, later["location"], step + 1)


def _dealt_badly(evidence: Evidence, loader: int, ledger: Ledger) -> None:
    step, described, _ = _passes(evidence.traces[0], loader)[0]
    parts = described["replicas"] * described["dealt"]
    if described["plain"] and parts > evidence.world:
        summary = f"an epoch trains on only {evidence.world / parts:.0%} of the samples"
        detail = f"has its samples split into {parts} shards, for {evidence.world} ranks"
        ledger.mismatch("samples-left-out", summary, detail, described["location"], step + 1)
    batches = [e.values["rows"] for e in evidence.traces[0].of_kind("batch") if e.values["loader"] == loader]
    workers = described["workers"]
    if 1 < workers < len(batches) and batches[0] == batches[1] != batches[workers]:
        summary = f"each batch comes {workers} times, once from each DataLoader worker"
        detail = "has workers that each read the whole iterable dataset"
        ledger.mismatch("unsharded-data", summary, detail, described["location"], step + 1)


def compare(evidence: Evidence, ledger: Ledger) -> None:
    steps: list[Sequence[Window]] = [same for same in evidence.steps if any(b.own for b in same[0].micro_batches)]
    varying = len({tuple(_inputs(same[0])) for same in steps}) > 1
    for a, b in itertools.combinations(range(len(evidence.traces)), 2):
        if steps and all(_same_samples(same[a], same[b], varying) for same in steps):
            first = steps[0][a]
            backward = first.micro_batches[0]
            built = [d["location"] for _, d in evidence.events("pass") if d["loader"] == backward.loader]
            location = built[0] if built else backward.inputs[0]["location"] if backward.inputs else backward.location
            summary = f"ranks {a} and {b} train on the same samples from optimizer step {first.number}"
            ledger.mismatch("unsharded-data", summary, "gives each rank the same batches", location, first.number)
    for loader in sorted(set.intersection(*map(_training_loaders, evidence.traces))):
        _overlap(evidence, loader, ledger)
        _repeated_order(evidence, loader, ledger)
        _dealt_badly(evidence, loader, ledger)
