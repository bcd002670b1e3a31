"""The launches of one check: the script as it is, the experiments that it calls for, and then its fixes."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Mapping, Sequence

from .. import catalogue
from ..core.events.experiments import FirstStep, RedealBegan
from . import job, rulebook
from .evidence import Evidence, arrange
from .finding import Check, Judgement
from .invariants.global_batch import has_a_loader
from .invariants.only_the_sum import is_in_question
from .invariants.whole_model import is_cut
from .judge import judge
from .measurements import redeal, trials
from .probes import variables
from .rule import Needs
from .sandbox import scratch
from .sandbox.access import Access
from .uncompiled import steps_to_repeat
from .watched import WatchedJob

MOST_RETRIES = 3  # each costs a whole run, and a script seldom has more bugs with a fix
# A further launch may wait for a rank that never comes. It gets these seconds, and so many times what the first took.
_LEAST_TIMEOUT = 20.0
_TIMEOUT_FACTOR = 3

# Given the number of steps and more variables for the ranks, it launches the job.
_Launch = Callable[[int, Mapping[str, str]], WatchedJob]


def _ended_too_soon_to_deal_again(evidence: Evidence) -> bool:
    if evidence.of(RedealBegan):
        return not redeal.is_complete(evidence)
    return evidence.job.finished and has_a_loader(evidence) and not evidence.after_join


def _with_experiments(watched: WatchedJob, launch: _Launch, say: Callable[[str], None]) -> WatchedJob:
    evidence = arrange(watched)
    if Needs.STEPS_OF_EVERY_RANK not in rulebook.needs_met(evidence):
        return watched
    if _ended_too_soon_to_deal_again(evidence):
        say("running again, to split one batch between the ranks in several ways")
        watched = dataclasses.replace(watched, redealt=launch(trials.steps_for(evidence, rounds=1), {}))
    in_question = is_in_question(evidence)
    if in_question or trials.on_flat_shards(evidence):
        say("running the ranks on test gradients, to see what the script does with them")
        plan = trials.plan(evidence)
        trial = launch(trials.steps_for(evidence, len(plan["rounds"])), {variables.TRIAL: json.dumps(plan)})
        watched = dataclasses.replace(watched, trial=trial)
    references = {}
    if in_question or trials.clips_by_the_script(evidence):
        references["single_process"] = "on test gradients", {variables.TRIAL: ""}
    if is_cut(evidence):
        references["uncut"] = "with the whole model", {variables.FIRST_STEP: "1"}
    for field, (how, told) in references.items():
        if watched.sandboxes > 1:
            return dataclasses.replace(watched, why_no_single_process="the job runs on several nodes")
        say(f"running one process {how}, as a reference")
        single_process = launch(trials.steps_for(evidence, rounds=1), {variables.SINGLE_PROCESS: "1", **told})
        watched = dataclasses.replace(watched, **{field: single_process})  # type: ignore[arg-type]
        for error in [*single_process.errors, *(rank.error for rank in single_process.ranks if rank.error)]:
            return dataclasses.replace(
                watched, why_no_single_process=f"as one process, the script fails with {error.type}"
            )
    if watched.uncut and watched.uncut.ranks and any(first.drew_random_numbers for first in evidence.of(FirstStep)):
        say("running the ranks' first step without dropout")
        ranks = launch(trials.steps_for(evidence, rounds=1), {variables.FIRST_STEP: "1"})
        watched = dataclasses.replace(watched, without_dropout=ranks)
    return watched


def _once(
    command: Sequence[str],
    steps: int,
    timeout: float,
    fixes: Sequence[str],
    access: Access,
    say: Callable[[str], None],
) -> Judgement:
    """One watched launch, and the further ones that it calls for."""
    with contextlib.ExitStack() as folders:
        first, began = folders.enter_context(scratch.create()), time.monotonic()
        watched = as_it_ran = job.run(command, first, steps, timeout, fixes, access, say)
        further_timeout = min(timeout, _LEAST_TIMEOUT + _TIMEOUT_FACTOR * (time.monotonic() - began))
        judged = judge(watched)
        if judged.failures or not judged.steps or len(watched.ranks) < judged.world_size:
            return judged

        def again(steps: int, told: Mapping[str, str], timeout: float = further_timeout) -> WatchedJob:
            return job.run(command, folders.enter_context(scratch.create()), steps, timeout, fixes, access, extra=told)

        if not judged.findings:
            watched = _with_experiments(watched, again, say)
        else:
            watched = dataclasses.replace(
                watched, why_no_single_process="that is not tried until the fault is repaired"
            )
        if repeated := steps_to_repeat(arrange(as_it_ran)):
            say(f"running {repeated} steps without torch.compile, as a reference")
            uncompiled = again(repeated, {variables.UNCOMPILED: str(first.folder)}, timeout)
            watched = dataclasses.replace(watched, uncompiled=uncompiled)
        return judged if watched is as_it_ran else judge(watched)


def _fixes_for(judgement: Judgement) -> list[str]:
    ids = []
    for finding in judgement.findings:
        bug = finding.fix or finding.bug
        if bug and bug.fix:
            ids.append(bug.id)
    return ids


def check(command: Sequence[str], steps: int, timeout: float, access: Access, say: Callable[[str], None]) -> Check:
    if access.real_files:
        say("warning: the job runs on your real files and network, and may be run several times")
    say(f"watching up to {steps} optimizer steps")
    first = latest = _once(command, steps, timeout, (), access, say)
    fixes: tuple[str, ...] = ()
    for _ in range(MOST_RETRIES):  # one bug can hide the next
        more = tuple(dict.fromkeys([*fixes, *_fixes_for(latest)]))
        if more == fixes:
            break
        fixes = more
        say(f"running again with the fix for {catalogue.name_fixes(fixes)}")
        latest = _once(command, steps, timeout, fixes, access, say)
    return Check(tuple(command), first, fixes, latest if fixes else None)
