"""The two launches of ``check-resume``: the job until a few steps after a checkpoint, and then its resume."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from ...core.events.resume import LentRandomState, MicroBatch, Saved
from ...core.trace import encode
from .. import job
from ..finding import Check, Resume, Tried
from ..probes.resume.holding import lent_to
from ..probes.variables import RESUME, Launch
from ..sandbox import scratch, snapshot
from ..sandbox.access import Access
from ..watched import WatchedJob
from . import judge
from .keeper import STEPS_AFTER, Keeper


def _lend_the_random_state(saving: WatchedJob, tried: Tried, folder: Path) -> None:
    """See ``probes/resume/random_state.py``. The job may go back to an earlier checkpoint, or to its window's start."""
    in_background = any(saved.background for rank in saving.ranks for saved in rank.trace.of(Saved))
    in_doubt = tried.number > 1 or tried.micro_batches or in_background
    for rank in saving.ranks:
        for batch in rank.trace.of(MicroBatch, step=tried.step)[:1]:
            if batch.random:
                lent = LentRandomState(batch.random, batch.inputs if in_doubt else None)
                lent_to(folder, rank.number).write_bytes(encode(lent))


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
        _lend_the_random_state(saving, tried, second.folder)
        say("running the resuming command on the kept files")
        resumed = job.run(then, second, STEPS_AFTER, timeout, (), access, say, {RESUME: Launch.RESUMED.name})
        judgement, tried = judge.both_launches(saving, resumed, tried)
        return Check(tuple(command), judgement, resume=Resume(tuple(then), tried))
