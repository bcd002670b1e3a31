"""The two launches of ``check-resume``: the job until a few steps after a checkpoint, and then its resume."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .. import job
from ..finding import Check, Resume
from ..probes.variables import RESUME, Launch
from ..sandbox import scratch, snapshot
from ..sandbox.access import Access
from . import judge
from .keeper import STEPS_AFTER, Keeper


def check_resume(
    command: Sequence[str],
    then: Sequence[str],
    wanted: int | None,
    steps: int,
    timeout: float,
    access: Access,
    say: Callable[[str], None],
) -> Check:
    if access.real_files:
        say("warning: the job runs twice on your real files and network, and may replace its checkpoints")
    say(f"watching up to {steps} optimizer steps for a checkpoint")
    with scratch.create() as first, scratch.create() as second:
        keeper = Keeper(first.folder, wanted, steps, access.real_files, say)
        told = {RESUME: (Launch.ON_REAL_FILES if access.real_files else Launch.SAVING).name}
        saving = job.run(command, first, steps + STEPS_AFTER, timeout, (), access, say, told, keeper.has_enough)
        if stopped := judge.first_launch(saving, keeper, wanted, steps):
            return Check(tuple(command), stopped, resume=Resume(tuple(then)))
        assert keeper.kept
        tried = judge.describe(saving, keeper.kept, first.folder)
        snapshot.hand_over(first.folder, second.folder)
        say("running the resuming command on the kept files")
        resumed = job.run(then, second, STEPS_AFTER, timeout, (), access, say, {RESUME: Launch.RESUMED.name})
        judgement, tried = judge.both_launches(saving, resumed, tried)
        return Check(tuple(command), judgement, resume=Resume(tuple(then), tried))
