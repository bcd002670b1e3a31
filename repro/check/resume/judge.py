"""From the two launches of ``check-resume`` to a verdict."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ...catalogue.entries.resume import checkpoint_takes_a_step, resume_loses_place, resume_skips_checkpoint
from ...core.events.resume import HiddenStep, Loaded, Position, Saved
from ...core.outcome import Verdict
from ...core.text import some
from .. import coverage, rulebook
from ..evidence import arrange
from ..finding import Doubt, Finding, Gap, Judgement, Limit, Tried
from ..invariants.resume import continuation, distances, optimizer
from ..invariants.resume.steps import Checkpoint, steps_of
from ..invariants.resume.verified import without_repeats
from ..invariants.resume.within_a_launch import as_saved, nothing_loaded
from ..judge import judgement_of, unjudged, without_ranks
from ..rule import Found, RuleGroup
from ..watched import WatchedJob
from . import pairing
from .checkpoint_choice import STEPS_AFTER, CheckpointChooser
from .pairing import Pairing

_MOST_SAVES = 5  # named in one sentence


def _ending(job: WatchedJob) -> rulebook.Ruling:
    """How a launch crashed or hung, or why it cannot be judged."""
    rules = [rule for rule in rulebook.all_rules() if rule.group is RuleGroup.ENDING]
    rules += [coverage.sandbox_refused, coverage.watching_failed, coverage.ended_without_a_cause]
    return rulebook.apply(arrange(job), rules)


def _steps(job: WatchedJob) -> int:
    return min((len(rank.trace.steps) for rank in job.ranks), default=0)


def _why_no_checkpoint(job: WatchedJob, wanted: int | None, limit: int) -> str:
    if job.refusals.write:
        return job.refusals.write.explanation
    steps, saves = min(_steps(job), limit), [str(each.steps) for each in pairing.positions(job) if each.steps <= limit]
    if not steps:
        return (
            "the script never stepped a torch.optim optimizer, so there is nothing to resume. If it found the "
            "checkpoint of a finished run, give it an empty output folder"
        )
    more = "" if job.finished else ", or raise --steps"
    if wanted and saves:
        return (
            f"there is no checkpoint {wanted} in {steps} optimizer steps: the job saved only after step "
            f"{some(saves, _MOST_SAVES)}. Give --checkpoint a number up to {len(saves)}, or have it save more "
            f"often{more}"
        )
    return (
        f"no checkpoint was saved in {steps} optimizer steps. Have the job save sooner, as after 5 steps{more}. It "
        "must save with torch.save, safetensors or torch.distributed.checkpoint, as the frameworks do"
    )


def first_launch(job: WatchedJob, chooser: CheckpointChooser, wanted: int | None, limit: int) -> Judgement | None:
    """The verdict, if this launch leaves nothing to resume from or to compare with."""
    if job.sandboxes > 1:
        return unjudged(
            "the job runs on several nodes, whose sandboxes share no files. Run check-resume with all ranks on one node"
        )
    if without := without_ranks(job):
        return without
    ending, has_gone_on = _ending(job), chooser.kept and _steps(job) >= chooser.kept.steps + STEPS_AFTER
    if ending.findings and not has_gone_on:
        return judgement_of(arrange(job), ending, _steps(job))
    gaps = [gap for gap in ending.gaps if gap.doubt is Doubt.NOT_WATCHED or not has_gone_on]
    if not gaps and not chooser.kept:
        gaps.append(Gap(_why_no_checkpoint(job, wanted, limit), Doubt.NOTHING_SAVED))
    if not gaps:
        return None
    return dataclasses.replace(judgement_of(arrange(job), rulebook.ruling(gaps), _steps(job)), reason=gaps[0].text)


def _without_a_continuation(saving: WatchedJob, paired: Pairing) -> Iterator[Found]:
    position = paired.checkpoint.saved.position
    for rank, runs in zip(saving.ranks, paired.ranks):
        states = [each for saved in rank.trace.of(Saved) if saved.position == position for each in saved.optimizers]
        for found in [step.state.optimizer for step in runs.resumed[:1]]:
            alike = [each for each in states if distances.are_alike(each.weights, found.weights)]
            if alike:
                nearest = min(alike, key=lambda each: optimizer.weights_difference(each, found).error)
                yield from as_saved(paired.checkpoint, nearest, found, position.steps + 1, rank.number)
    yield Gap(
        f"the job takes no step after its checkpoint of step {position.steps}, so there is no unbroken run to compare "
        "with. Have it save sooner, or train for longer",
        Doubt.NOTHING_COMPARED,
    )


def _notes_on_the_save(saving: WatchedJob, checkpoint: Checkpoint) -> Iterator[Found]:
    saved = checkpoint.saved
    if any(each.shares_weights for each in pairing.saves(saving) if each.position == saved.position):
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


def _why_not_this_checkpoint(
    saving: WatchedJob, resumed: WatchedJob, paired: Pairing, files: Tried, chosen: bool
) -> str:
    """Where it is no fault of the script that it has not loaded the kept files. Otherwise the empty string."""
    if paired.checkpoint.loaded_at or paired.has_the_weights:
        return ""
    usual = {loaded.path for rank in saving.ranks for loaded in rank.trace.of(Loaded)}
    for loaded in (each for rank in resumed.ranks for each in rank.trace.of(Loaded)):
        if loaded.path not in usual:
            return (
                f"the resuming command loads {loaded.path}, which is from before this check, and not {files.path}. "
                "Point it at the new checkpoint, or give both commands an empty output folder"
            )
    parts = [saved for saved in pairing.saves(saving) if saved.position == paired.checkpoint.saved.position]
    if chosen and not any(saved.with_optimizer for saved in parts):
        return (
            f"the resuming command does not load {files.path}, which has no optimizer state and may only be an export "
            "of the weights. Choose another checkpoint, or leave --checkpoint out"
        )
    return ""


def _are_replicas(job: WatchedJob) -> bool:
    last = [step.state.optimizer for rank in job.ranks for step in steps_of(rank.trace)[_steps(job) - 1 :][:1]]
    return not any(
        optimizer.weights_difference(last[0], each) or optimizer.state_difference(last[0], each) for each in last
    )


def _on_other_ranks(saving: WatchedJob, resumed: WatchedJob, paired: Pairing) -> Iterator[Found]:
    """Rank 0 speaks for all, if they are replicas."""
    yield Gap(
        f"the samples and any sharded state: the resume has {len(resumed.ranks)} ranks, and the first launch had "
        f"{len(saving.ranks)}",
        Doubt.NOTHING_COMPARED,
    )
    if paired.steps and _are_replicas(saving) and _are_replicas(resumed):
        yield from continuation.compare(paired.checkpoint, paired.ranks[:1], only_the_state=True)


def _compare(saving: WatchedJob, resumed: WatchedJob, paired: Pairing) -> Iterator[Found]:
    checkpoint, unbroken = paired.checkpoint, paired.ranks[0].unbroken
    if len({len({step.state.optimizer.number for step in runs.before}) for runs in paired.ranks}) > 1:
        yield Gap("the ranks step different optimizers, so their steps cannot be paired", Doubt.TRAINED_ON_SOME_RANKS)
    elif len(saving.ranks) != len(resumed.ranks):
        yield from _on_other_ranks(saving, resumed, paired)
    elif not all(runs.unbroken for runs in paired.ranks):
        yield from _without_a_continuation(saving, paired)
    else:
        yield from continuation.compare(checkpoint, paired.ranks) if paired.steps else ()
        if resumed.finished and paired.steps < min(len(unbroken), STEPS_AFTER - paired.warm_up):
            step = unbroken[paired.steps].number
            summary = f"the resume loses its position: it ends before step {step}, where the unbroken run goes on"
            yield checkpoint.lost(resume_loses_place.BUG, summary, step)
        elif not paired.steps:
            why = resumed.refusals.write.explanation if resumed.refusals.write else "the resumed run took no step"
            yield Gap(why, Doubt.NOTHING_COMPARED)


def _limits(position: Position, compared: int) -> Iterator[Limit]:
    if compared:
        yield Limit(f"everything after optimizer step {position.steps + compared}, such as the order of later epochs")
    yield Limit("later checkpoints. Several faults show only after the first epoch: choose one with --checkpoint N")
    yield Limit("what training does not use, such as the best metric so far; and training itself: run ddp-repro check")


def _in_the_resume(judged: Judgement) -> Judgement:
    """So that the user knows which launch went wrong."""
    findings = [dataclasses.replace(each, summary=f"in the resumed run, {each.summary}") for each in judged.findings]
    return dataclasses.replace(judged, reason=f"in the resumed run, {judged.reason}", findings=tuple(findings))


def both_launches(saving: WatchedJob, resumed: WatchedJob, files: Tried, chosen: bool) -> tuple[Judgement, Tried]:
    """Also the checkpoint that the job resumed from. ``files`` is its latest, which the user may have ``chosen``."""
    if without := without_ranks(resumed):
        return _in_the_resume(without), files
    evidence, ending = arrange(resumed), _ending(resumed)
    if ending.findings or ending.gaps:
        return _in_the_resume(judgement_of(evidence, ending, _steps(resumed))), files
    paired = pairing.pair(saving, resumed, files)
    checkpoint, compared, tried = paired.checkpoint, paired.steps, files
    if why := _why_not_this_checkpoint(saving, resumed, paired, files, chosen):
        return judgement_of(evidence, rulebook.ruling([Gap(why, Doubt.NOTHING_COMPARED)]), 0), files
    found = [*_compare(saving, resumed, paired), *_notes_on_the_save(saving, checkpoint)]
    position = checkpoint.saved.position
    if position.steps != files.step:
        tried = pairing.tried(saving, checkpoint.saved, checkpoint.saved.path)
        if chosen:
            summary = f"the job resumes from step {position.steps}, although it has saved after step {files.step}"
            found.append(checkpoint.lost(resume_skips_checkpoint.BUG, summary, warning=True))
    found = without_repeats([*found, *nothing_loaded.examine(evidence), *_limits(position, compared)])
    judged = judgement_of(evidence, rulebook.ruling(found), compared)
    if judged.verdict is Verdict.MATCH:
        steps = f"{compared} step{'s' * (compared != 1)}"
        what = "in the state and the samples of" if continuation.NO_GRADIENTS in found else "in"
        judged = dataclasses.replace(judged, reason=f"no fault found {what} the {steps} after the resume")
    return judged, dataclasses.replace(tried, loaded_at=checkpoint.loaded_at)
