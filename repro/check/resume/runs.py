"""The two launches of ``check-resume``: the job until a few steps after a checkpoint, and then its resume."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.events.resume import LentRandomState, MicroBatch, Saved
from ...core.trace import encode
from .. import job
from ..finding import Check, Resume, Tried
from ..probes.resume.holding import lent_to
from ..probes.variables import RESUME, Launch
from ..sandbox import scratch, snapshot
from ..sandbox.access import Access
from ..sandbox.scratch import Scratch
from ..watched import WatchedJob
from . import judge, pairing
from .checkpoint_choice import LAST, STEPS_AFTER, CheckpointChooser


def _lend_the_random_state(saving: WatchedJob, tried: Tried, folder: Path) -> None:
    """See ``probes/resume/random_state.py``. The job may go back to an earlier checkpoint, or to its window's start."""
    in_background = any(saved.background for rank in saving.ranks for saved in rank.trace.of(Saved))
    in_doubt = tried.number > 1 or tried.micro_batches or in_background
    for rank in saving.ranks:
        for batch in rank.trace.of(MicroBatch, step=tried.step)[:1]:
            if batch.random:
                lent = LentRandomState(batch.random, batch.inputs if in_doubt else None)
                lent_to(folder, rank.number).write_bytes(encode(lent))


@dataclass(frozen=True)
class _Request:
    command: tuple[str, ...]
    then: tuple[str, ...]
    steps: int
    timeout: float
    access: Access
    say: Callable[[str], None]

    def launch(
        self, folder: Scratch, launch: Launch, has_enough: job.HasEnough = lambda node, sandbox: False
    ) -> WatchedJob:
        command, steps = (self.then, 0) if launch is Launch.RESUMED else (self.command, self.steps)
        told = {RESUME: launch.name}
        return job.run(command, folder, steps + STEPS_AFTER, self.timeout, (), self.access, self.say, told, has_enough)


def _attempt(request: _Request, wanted: int | None) -> tuple[Check, bool]:
    """Also whether the resuming command was seen to load anything that the first launch had saved."""
    real_files = request.access.real_files
    with scratch.create() as first, scratch.create() as second:
        chooser = CheckpointChooser(first.folder, wanted, request.steps, real_files, request.say)
        saving = request.launch(first, Launch.ON_REAL_FILES if real_files else Launch.SAVING, chooser.has_enough)
        if stopped := judge.first_launch(saving, chooser, wanted, request.steps):
            return Check(request.command, stopped, resume=Resume(request.then)), False
        assert chooser.kept
        files = pairing.kept(saving, chooser.kept, first.folder)
        snapshot.hand_over(first.folder, second.folder)
        _lend_the_random_state(saving, files, second.folder)
        request.say("running the resuming command on the kept files")
        resumed = request.launch(second, Launch.RESUMED)
        judgement, tried = judge.both_launches(saving, resumed, files, chosen=wanted not in (None, LAST))
        check = Check(request.command, judgement, resume=Resume(request.then, tried))
        return check, bool(pairing.new_loads(saving, resumed))


def check_resume(
    command: Sequence[str],
    then: Sequence[str],
    wanted: int | None,
    steps: int,
    timeout: float,
    access: Access,
    say: Callable[[str], None],
) -> Check:
    """``wanted`` is the number of the checkpoint, if the user has chosen one."""
    if access.real_files:
        say("warning: the job runs twice on your real files and network, and may replace its checkpoints")
    say(f"watching up to {steps} optimizer steps for a checkpoint")
    request = _Request(tuple(command), tuple(then), steps, timeout, access, say)
    first, has_loaded = _attempt(request, wanted)
    has_resumed = first.resume and first.resume.checkpoint
    if not has_resumed or has_loaded or not first.judgement.findings or wanted or access.real_files:
        return first
    # It may look for a file that the job writes later, or for a mark that the job sets once a save has finished.
    say("the resuming command has loaded nothing, so trying again with the files of a later checkpoint")
    later, has_loaded = _attempt(request, LAST)
    return later if has_loaded else first
