"""The runs of one check: the script as it is, its references, then with the fixes that its findings call for."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import catalogue
from . import job, rulebook
from .derived.handover import last_step_alone
from .evidence import arrange
from .finding import Check, Judgement
from .judge import judge
from .probes import variables
from .rule import Needs
from .sandbox import scratch
from .sandbox.access import Access
from .uncompiled import steps_to_repeat
from .watched import WatchedJob

MOST_RETRIES = 3  # each costs a whole run, and a script seldom has more bugs with a fix
# One process may wait for a rank that never comes. It gets these seconds, and so many times what the ranks took.
_LEAST_PATIENCE = 20.0
_PATIENCE = 3


def _all_samples_are_here(folder: Path, world: int) -> bool:
    """Ranks on other nodes keep theirs."""
    return len({path.name.split(".")[1] for path in folder.glob("*.step")}) == world


def _once(
    command: Sequence[str],
    steps: int,
    timeout: float,
    fixes: Sequence[str],
    access: Access,
    say: Callable[[str], None],
) -> Judgement:
    """One watched run, and the references that it calls for. Most call for none."""
    with contextlib.ExitStack() as folders:
        first, began = folders.enter_context(scratch.create()), time.monotonic()
        watched = job.run(command, first, steps, timeout, fixes, access, say)
        patience = min(timeout, _LEAST_PATIENCE + _PATIENCE * (time.monotonic() - began))
        judged = judge(watched)
        if judged.failures or not judged.steps or len(watched.ranks) < judged.world_size:
            return judged

        def again(role: str, steps: int, timeout: float) -> WatchedJob:
            place, told = folders.enter_context(scratch.create()), {role: str(first.folder)}
            return job.run(command, place, steps, timeout, fixes, access, extra=told)

        evidence = arrange(watched)
        if repeated := steps_to_repeat(evidence):
            say(f"running {repeated} steps without torch.compile, as a reference")
            watched = dataclasses.replace(watched, uncompiled=again(variables.UNCOMPILED, repeated, timeout))
        comparable = not judged.findings and Needs.STEPS_OF_EVERY_RANK in rulebook.needs_met(evidence)
        if comparable and _all_samples_are_here(first.folder, evidence.world) and (last := last_step_alone(evidence)):
            say("running one process on the ranks' gradients, as a reference")
            watched = dataclasses.replace(watched, alone=again(variables.ALONE, last, patience))
        return judge(watched) if watched.uncompiled or watched.alone else judged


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
