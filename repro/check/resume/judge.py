"""From the two launches of ``check-resume`` to a verdict."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...catalogue.entries import checkpoint_takes_a_step, resume_loses_place
from ...core.events.resume import HiddenStep, Loaded, Position, Saved
from ...core.outcome import Verdict
from ...core.text import some
from .. import coverage, rulebook
from ..evidence import arrange
from ..finding import Doubt, Finding, Gap, Judgement, Limit, Tried
from ..invariants.resume import continuation, distances, optimizer
from ..invariants.resume.steps import Checkpoint, RankRuns, TrainingStep, steps_of
from ..invariants.resume.verified import without_repeats
from ..invariants.resume.within_a_launch import CLOCK_SLACK, as_saved, nothing_loaded
from ..judge import judgement_of, unjudged, without_ranks
from ..rule import Found, Topic
from ..sandbox import snapshot
from ..watched import WatchedJob
from .keeper import STEPS_AFTER, Keeper

_MOST_SAVES = 5  # named in one sentence


def _ending(job: WatchedJob) -> rulebook.Ruling:
    """How a launch crashed or hung, or why it cannot be judged."""
    rules = [rule for rule in rulebook.all_rules() if rule.topic is Topic.ENDING]
    rules += [coverage.sandbox_refused, coverage.watching_failed, coverage.ended_without_a_cause]
    return rulebook.apply(arrange(job), rules)


def _saves(job: WatchedJob) -> list[Saved]:
    """In order, and at each position those of the lowest rank first."""
    return sorted((saved for rank in job.ranks for saved in rank.trace.of(Saved)), key=lambda saved: saved.position)


def _positions(job: WatchedJob) -> list[Position]:
    return list(dict.fromkeys(saved.position for saved in _saves(job)))


def _steps(job: WatchedJob) -> int:
    return min((len(rank.trace.steps) for rank in job.ranks), default=0)


def _why_no_checkpoint(job: WatchedJob, wanted: int | None, limit: int) -> str:
    if job.refusals.write:
        return job.refusals.write.explanation
    steps, saves = min(_steps(job), limit), [str(each.steps) for each in _positions(job) if each.steps <= limit]
    if not steps:
        return (
            "the script never stepped a torch.optim optimizer, so there is nothing to resume. If it found the "
            "checkpoint of a finished run, give it an empty output folder"
        )
    more = "" if job.finished else ", or raise --steps"
    if wanted and saves:
        return (
            f"there is no checkpoint {wanted} in {steps} optimizer steps: the job saved only after step "
            f"{some(saves, _MOST_SAVES)}. Choose an earlier one, have it save sooner{more}"
        )
    return (
        f"no checkpoint was saved in {steps} optimizer steps. Have the job save sooner, as after 5 steps{more}. It "
        "must save with torch.save, safetensors or torch.distributed.checkpoint, as the frameworks do"
    )


def first_launch(job: WatchedJob, keeper: Keeper, wanted: int | None, limit: int) -> Judgement | None:
    """The verdict, if this launch leaves nothing to resume from or to compare with."""
    if job.sandboxes > 1:
        return unjudged(
            "the job runs on several nodes, whose sandboxes share no files. Run check-resume with all ranks on one node"
        )
    if without := without_ranks(job):
        return without
    ending, has_gone_on = _ending(job), keeper.kept and _steps(job) >= keeper.kept.steps + STEPS_AFTER
    if ending.findings and not has_gone_on:
        return judgement_of(arrange(job), ending, _steps(job))
    gaps = [gap for gap in ending.gaps if gap.doubt is Doubt.NOT_WATCHED or not has_gone_on]
    if not gaps and not keeper.kept:
        gaps.append(Gap(_why_no_checkpoint(job, wanted, limit), Doubt.NOTHING_SAVED))
    if not gaps:
        return None
    return dataclasses.replace(judgement_of(arrange(job), rulebook.ruling(gaps), _steps(job)), reason=gaps[0].text)


def describe(job: WatchedJob, kept: Position, folder: Path) -> Tried:
    """The script may have renamed what it saved, so the largest of the new files in the snapshot names it."""
    saves = [saved for saved in _saves(job) if saved.position == kept]
    sizes = snapshot.written_since(folder, min(saved.began for saved in saves) - snapshot.CLOCK_TICK)
    paths = [saved.path for saved in saves if any(f"{path}/".startswith(f"{saved.path}/") for path in sizes)]
    path = next(filter(None, paths), "") or max(sizes, key=sizes.__getitem__, default=saves[0].path)
    return Tried(_positions(job).index(kept) + 1, kept.steps, kept.backwards, path, saves[0].location)


def _fresh(resumed: WatchedJob, saving: WatchedJob) -> list[tuple[int, Loaded]]:
    """The loads of what the first launch saved, each after so many steps."""
    since = _saves(saving)[0].began - CLOCK_SLACK
    loads = [pair for rank in resumed.ranks for pair in rank.trace.with_steps(Loaded) if pair[1].modified >= since]
    return sorted(loads, key=lambda pair: pair[0])


def _weights_are_those_of(index: int, first: Sequence[list[TrainingStep]], again: Sequence[list[TrainingStep]]) -> bool:
    for steps, resumed in zip(first, again):
        if index >= len(steps) or optimizer.weights_difference(
            steps[index].state.optimizer, resumed[0].state.optimizer
        ):
            return False
    return True


def _resumed_from(
    saving: WatchedJob, kept: Saved, first: Sequence[list[TrainingStep]], again: Sequence[list[TrainingStep]]
) -> Saved:
    """The weights tell. A job may prefer an earlier checkpoint, and a thread may write one some steps late."""
    candidates = [saved for saved in _saves(saving) if saved.position < kept.position]
    if kept.background:
        candidates += [dataclasses.replace(kept, position=Position(step)) for step in range(1, kept.position.steps)]
    for saved in (kept, *sorted(candidates, key=lambda each: each.position, reverse=True)):
        if _weights_are_those_of(saved.position.steps, first, again):
            return saved
    return kept


def _without_a_continuation(
    checkpoint: Checkpoint, saving: WatchedJob, again: Sequence[list[TrainingStep]]
) -> Iterator[Found]:
    position = checkpoint.saved.position
    for rank, steps in zip(saving.ranks, again):
        states = [each for saved in rank.trace.of(Saved) if saved.position == position for each in saved.optimizers]
        for found in [step.state.optimizer for step in steps[:1]]:
            alike = [each for each in states if distances.are_alike(each.weights, found.weights)]
            if alike:
                nearest = min(alike, key=lambda each: optimizer.weights_difference(each, found).error)
                yield from as_saved(checkpoint, nearest, found, position.steps + 1, rank.number)
    yield Gap(
        f"the job takes no step after its checkpoint of step {position.steps}, so there is no unbroken run to compare "
        "with. Have it save sooner, or train for longer",
        Doubt.NOTHING_COMPARED,
    )


def _notes_on_the_save(saving: WatchedJob, checkpoint: Checkpoint) -> Iterator[Found]:
    saved = checkpoint.saved
    if any(each.shares_weights for each in _saves(saving) if each.position == saved.position):
        yield Gap(
            f"a thread at {saved.location} saves the very tensors that training goes on to change. Training was held "
            "until it had finished, which a real run is not. Clone the state before the thread starts",
            Doubt.SAVE_RACES_TRAINING,
        )
    if not saved.position.steps:
        yield Gap(
            "the optimizer had taken no step before the checkpoint, so there was little to lose. Choose a later one "
            "with --checkpoint",
            Doubt.NOTHING_COMPARED,
        )
    for rank in saving.ranks:
        loaded = any(not step for step, _ in rank.trace.with_steps(Loaded))
        for hidden in [] if loaded else rank.trace.of(HiddenStep, step=0):
            if any(step.state.optimizer.state for step in steps_of(rank.trace)[:1]):
                summary = "the optimizer has taken a step before training begins, so its count of steps is one too high"
                detail = "takes the state dict of an optimizer that has no state yet"
                yield Finding(checkpoint_takes_a_step.BUG, summary, detail, hidden.location, 1, warning=True)


def _other_checkpoint(saving: WatchedJob, resumed: WatchedJob) -> str | None:
    """A file from before the check, which only the resuming command reads."""
    usual = {loaded.path for rank in saving.ranks for loaded in rank.trace.of(Loaded)}
    return next((each.path for rank in resumed.ranks for each in rank.trace.of(Loaded) if each.path not in usual), None)


def _compare(saving: WatchedJob, resumed: WatchedJob, tried: Tried) -> tuple[list[Found], Checkpoint, int]:
    """Also the checkpoint that the job resumed from, and the number of steps that were compared."""
    kept = next(saved for saved in _saves(saving) if saved.position == Position(tried.step, tried.micro_batches))
    fresh = _fresh(resumed, saving)
    loads = [loaded for step, loaded in fresh if step == fresh[0][0]]
    loaded_at = next((each.location for each in loads if each.path == tried.path), loads[0].location if loads else None)
    first = [steps_of(rank.trace) for rank in saving.ranks]
    warm_up = fresh[0][0] if fresh and fresh[0][0] < _steps(resumed) else 0
    again = [steps_of(rank.trace)[warm_up:] for rank in resumed.ranks]
    checkpoint = Checkpoint(_resumed_from(saving, kept, first, again) if all(again) else kept, loaded_at)
    start = checkpoint.saved.position.steps
    ranks = [RankRuns(n, steps[:start], steps[start:], later) for n, (steps, later) in enumerate(zip(first, again))]
    compared = min(len(runs.pairs) for runs in ranks)
    has_the_weights = compared and _weights_are_those_of(start, first, again)
    if not fresh and not has_the_weights and (other := _other_checkpoint(saving, resumed)):
        text = (
            f"the resuming command loads {other}, which is from before this check, and not {tried.path}. Point it at "
            "the new checkpoint, or give both commands an empty output folder"
        )
        return [Gap(text, Doubt.NOTHING_COMPARED)], checkpoint, 0
    if len({len({step.state.optimizer.number for step in runs.before}) for runs in ranks}) > 1:
        return [Gap("the ranks step different optimizers, so their steps cannot be paired")], checkpoint, 0
    found: list[Found] = []
    if len(first) != len(again):
        text = f"the resume has {len(again)} ranks and the first launch had {len(first)}, so the samples differ anyway"
        found.append(Gap(text, Doubt.NOTHING_COMPARED))
        whole = all(_weights_are_those_of(0, steps[:1], steps[1:2]) for steps in (first, again) if all(steps))
        found += continuation.compare(checkpoint, ranks[:1], only_the_state=True) if whole and compared else []
    elif not all(runs.unbroken for runs in ranks):
        found += _without_a_continuation(checkpoint, saving, again)
    elif compared:
        found += continuation.compare(checkpoint, ranks)
    if resumed.finished and compared < min(len(ranks[0].unbroken), STEPS_AFTER - warm_up) and len(first) == len(again):
        summary = (
            f"the resume loses the position in training: it ends after step {start + compared}, where the unbroken run "
            "goes on"
        )
        found.append(checkpoint.lost(resume_loses_place.BUG, summary, start + compared + 1))
    return [*found, *_notes_on_the_save(saving, checkpoint)], checkpoint, compared


def _limits(saving: WatchedJob, position: Position, compared: int) -> Iterator[Limit]:
    if compared:
        yield Limit(f"everything after optimizer step {position.steps + compared}, such as the order of later epochs")
    yield Limit("later checkpoints. Several faults show only after the first epoch: choose one with --checkpoint N")
    yield Limit("what training does not use, such as the best metric so far; and training itself: run ddp-repro check")


def _in_the_resume(judged: Judgement) -> Judgement:
    """So that the user knows which launch went wrong."""
    findings = [dataclasses.replace(each, summary=f"in the resumed run, {each.summary}") for each in judged.findings]
    return dataclasses.replace(judged, reason=f"in the resumed run, {judged.reason}", findings=tuple(findings))


def both_launches(saving: WatchedJob, resumed: WatchedJob, tried: Tried) -> tuple[Judgement, Tried]:
    if without := without_ranks(resumed):
        return _in_the_resume(without), tried
    evidence, ending = arrange(resumed), _ending(resumed)
    if ending.findings or ending.gaps:
        return _in_the_resume(judgement_of(evidence, ending, _steps(resumed))), tried
    found, checkpoint, compared = _compare(saving, resumed, tried)
    position = checkpoint.saved.position
    if position.steps != tried.step:
        found.append(Limit(f"the files of step {tried.step}: the job resumes from the state of step {position.steps}"))
        path = checkpoint.saved.path if os.path.basename(checkpoint.saved.path) else tried.path
        number = 1 + sum(each < position for each in _positions(saving))
        tried = Tried(number, position.steps, position.backwards, path, checkpoint.saved.location)
    if not compared and not any(isinstance(each, (Gap, Finding)) for each in found):
        why = resumed.refusals.write.explanation if resumed.refusals.write else "the resumed run took no step"
        found.append(Gap(why, Doubt.NOTHING_COMPARED))
    found = without_repeats([*found, *nothing_loaded.examine(evidence), *_limits(saving, position, compared)])
    judged = judgement_of(evidence, rulebook.ruling(found), compared)
    if judged.verdict is Verdict.MATCH:
        steps = f"{compared} step{'s' * (compared != 1)}"
        judged = dataclasses.replace(judged, reason=f"no fault found in the {steps} after the resume")
    return judged, dataclasses.replace(tried, loaded_at=checkpoint.loaded_at)
