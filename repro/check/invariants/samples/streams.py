"""Random numbers that should differ between ranks or workers, and do not."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from ....catalogue.entries import same_noise_on_all_ranks, unsharded_data, workers_share_generator
from ....core.events.backward import BackwardRan
from ....core.events.data import PassBegan
from ....core.events.samples import Evaluated, NoiseDrawn, WorkersInStep
from ....core.trace import Trace
from ...evidence import Evidence
from ...finding import Finding
from ...rule import Found, Topic, rule
from .loaders import training_loaders

_FEWEST_BATCHES = 3  # a warm-up, or a dummy batch, may be the same everywhere
_OWN_STREAM = (
    "Add the rank to the seed that the batches are drawn from, as in torch.manual_seed(seed + rank), or to that of "
    "the numpy or random generator. If they are read in order, give each rank every world_size-th batch."
)


def _batches(trace: Trace) -> list[str]:
    """The first input of each backward. One that comes again, as a constant or a small pool's does, is left blank."""
    digests = [backward.feed.inputs[0].digest if backward.feed.inputs else "" for backward in trace.of(BackwardRan)]
    digests = [digest for digest, _ in itertools.groupby(digests)]  # a batch may have several backwards
    counts = Counter(digests)
    return [digest if counts[digest] == 1 else "" for digest in digests]


def _seen_before(leader: Sequence[str], follower: Sequence[str]) -> int:
    """How many of the follower's batches the leader had at an earlier turn."""
    turns = {digest: turn for turn, digest in enumerate(leader) if digest}
    return sum(turns.get(digest, turn) < turn for turn, digest in enumerate(follower))


def _only_evaluated(trace: Trace, trained: Sequence[str]) -> set[str]:
    """Nothing for a rank that evaluates its own training batches too: it goes through all the data."""
    evaluated = {seen.digest for seen in trace.of(Evaluated)} - {""}
    return evaluated if len(evaluated.intersection(trained)) < _FEWEST_BATCHES else set()


def _replayed(evidence: Evidence, batches: Sequence[Sequence[str]], leader: int, follower: int) -> int:
    """Where data is dealt anew in each epoch, every rank has batches that another had first. A leader has none."""
    ours, theirs = batches[leader], batches[follower]
    if any(_seen_before(other, ours) for other in batches):
        return 0
    evaluated = _only_evaluated(evidence.traces[leader], ours)
    also_by_follower = {seen.digest for seen in evidence.traces[follower].of(Evaluated)}
    return _seen_before(ours, theirs) + len((evaluated - also_by_follower).intersection(theirs))


@rule(Topic.DATA)
def streams_shifted(evidence: Evidence) -> Iterator[Found]:
    """One stream, of which a rank has used up more, as rank 0 does when it alone evaluates."""
    if any(not loader.epochs[0][0].began.iterable for loader in training_loaders(evidence)):
        return
    batches = list(map(_batches, evidence.traces))
    for leader, follower in itertools.permutations(range(len(batches)), 2):
        count = _replayed(evidence, batches, leader, follower)
        if count >= _FEWEST_BATCHES:
            ahead, behind = (evidence.job.ranks[index].number for index in (leader, follower))
            summary = f"rank {behind} trains on the batches of rank {ahead}, only later ({count} of those watched)"
            line = evidence.traces[0].of(BackwardRan)[0].feed.location
            detail = "is fed from one stream of batches on both ranks"
            yield Finding(unsharded_data.BUG, summary, detail, line, 1, advice=_OWN_STREAM)
            return


def _noise_of_training(trace: Trace) -> dict[str | None, list[str]]:
    """By line, the draws with a row for each sample of the backward that follows them in their step."""
    found: dict[str | None, list[str]] = {}
    waiting: list[tuple[int, NoiseDrawn]] = []
    for moment in trace.moments:
        if isinstance(moment.event, NoiseDrawn):
            waiting.append((moment.step, moment.event))
        elif isinstance(moment.event, BackwardRan):
            for step, noise in waiting:
                if step == moment.step and noise.rows == moment.event.feed.rows:
                    found.setdefault(noise.location, []).append(noise.digest)
            waiting = []
    return found


@rule(Topic.DATA, superseded_by=(unsharded_data.BUG,))
def same_noise(evidence: Evidence) -> Iterator[Found]:
    first, *others = map(_noise_of_training, evidence.traces)
    for line, digests in first.items():
        if others and len(set(digests)) > 1 and all(other.get(line) == digests for other in others):
            summary = "every rank draws the same noise for its samples"
            detail = "draws the same numbers on each rank"
            yield Finding(same_noise_on_all_ranks.BUG, summary, detail, line, 2, warning=True)
            return


@rule(Topic.DATA)
def workers_draw_in_step(evidence: Evidence) -> Iterator[Found]:
    trained = {backward.feed.loader for backward in evidence.of(BackwardRan)}
    lines = {began.loader: began.location for began in evidence.of(PassBegan)}
    for seen in evidence.of(WorkersInStep):
        if seen.loader in trained:
            summary = "the DataLoader's workers draw the same random numbers for their batches"
            detail = f"has workers whose copies of {seen.generator} start from one state"
            advice = (
                f"Seed {seen.generator} in each worker from torch.utils.data.get_worker_info().seed, in the loader's "
                "worker_init_fn. That seed differs between workers and between epochs."
            )
            yield Finding(workers_share_generator.BUG, summary, detail, lines[seen.loader], 1, advice=advice)
            return
