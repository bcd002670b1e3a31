"""Random numbers that should differ between ranks, or between a DataLoader's workers, and do not."""

from __future__ import annotations

from collections.abc import Iterator

from ....catalogue.entries.data import same_noise_on_all_ranks, unsharded_data, workers_share_generator
from ....core.events.backward import BackwardRan
from ....core.events.data import PassBegan
from ....core.events.samples import NoiseDrawn, WorkersInStep
from ....core.trace import Trace
from ...evidence import Evidence
from ...finding import Finding
from ...rule import Found, RuleGroup, rule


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


@rule(RuleGroup.DATA, superseded_by=(unsharded_data.BUG,))
def same_noise(evidence: Evidence) -> Iterator[Found]:
    first, *others = map(_noise_of_training, evidence.traces)
    for line, digests in first.items():
        if others and len(set(digests)) > 1 and all(other.get(line) == digests for other in others):
            summary = "every rank draws the same noise for its samples"
            detail = "draws the same numbers on each rank"
            yield Finding(same_noise_on_all_ranks.BUG, summary, detail, line, 2, warning=True)
            return


@rule(RuleGroup.DATA)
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
