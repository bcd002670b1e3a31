"""The rules of ``check`` for a script that saves and loads within the watched steps.

It may load in order to start another stage of training, so what does not come back is a warning.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from ....catalogue.entries.resume import load_matches_no_key, resume_loses_schedule
from ....core.events.resume import Loaded, NoKeyMatched, OptimizerState, Saved, StateSeen
from ....core.trace import Trace
from ...evidence import Evidence
from ...finding import Finding, Limit
from ...rule import Found, Needs, RuleGroup, rule
from . import distances, optimizer
from .steps import Checkpoint
from .verified import without_repeats

# A file system's clock may be a tick behind that of the process, and some keep only whole seconds.
CLOCK_SLACK = 1.0


@rule(RuleGroup.RESUME, Needs.A_RANK)
def nothing_loaded(evidence: Evidence) -> Iterator[Found]:
    for miss in evidence.of(NoKeyMatched):
        summary = (
            f"load_state_dict loads nothing, and strict=False hides that: it is given keys such as {miss.offered!r} "
            f"for a model with keys such as {miss.wanted!r}"
        )
        yield Finding(load_matches_no_key.BUG, summary, "matches no key", miss.location)


def as_saved(
    checkpoint: Checkpoint, saved: OptimizerState, found: OptimizerState, step: int, rank: int
) -> Iterator[Found]:
    """Against the state at the save itself. The script may step its scheduler after that, but never back."""
    yield from optimizer.weights_and_state(checkpoint, saved, found, step, rank)
    for then, now in zip(saved.schedules, found.schedules):
        was, is_now = then.numbers.get("last_epoch", 0), now.numbers.get("last_epoch", 0)
        if then.kind == now.kind and is_now < was:
            summary = f"the resume loses the schedule: {now.kind} is at {is_now:g} where it was saved at {was:g}"
            yield checkpoint.lost(resume_loses_schedule.BUG, summary, step)


def _source(saves: Sequence[Saved], found: OptimizerState) -> tuple[Saved, OptimizerState] | None:
    """The save that has these weights. Or else, for an optimizer that is new, the latest of such a model."""
    alike = []
    for saved in reversed(saves):
        alike += [(saved, each) for each in saved.optimizers if distances.are_alike(each.weights, found.weights)]
    for saved, each in alike:
        if not optimizer.weights_difference(each, found):
            return saved, each
    is_new = all(each.number != found.number for saved in saves for each in saved.optimizers)
    return alike[0] if alike and is_new else None


def _reloads(trace: Trace, rank: int) -> Iterator[Found]:
    saves: list[Saved] = []
    loaded: list[Loaded] = []
    for moment in trace.moments:
        event = moment.event
        if isinstance(event, Saved):
            saves.append(event)
        elif isinstance(event, Loaded):
            loaded.append(event)
        elif isinstance(event, StateSeen) and (source := _source(saves, event.optimizer)):
            fresh = [each for each in loaded if each.modified >= saves[0].began - CLOCK_SLACK]
            if fresh:
                checkpoint = Checkpoint(source[0], fresh[-1].location)
                for found in as_saved(checkpoint, source[1], event.optimizer, moment.step + 1, rank):
                    # An optimizer that is as it was saved may just have gone on, beside a load into something else.
                    if isinstance(found, Finding) or source[1].number != event.optimizer.number:
                        yield found


@rule(RuleGroup.RESUME)
def state_comes_back(evidence: Evidence) -> Iterator[Found]:
    found = [each for rank in evidence.job.ranks for each in _reloads(rank.trace, rank.number)]
    if not found:
        yield Limit("whether the job resumes from a checkpoint as if it had never stopped: run ddp-repro check-resume")
        return
    yield Limit("whether a resume also keeps the samples and all other state: run ddp-repro check-resume")
    if not evidence.of(NoKeyMatched):
        for each in without_repeats(found):
            yield dataclasses.replace(each, warning=True) if isinstance(each, Finding) else each
