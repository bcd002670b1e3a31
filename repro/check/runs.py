"""The runs of one check: the script as it is, then with the fixes that its findings call for."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .. import catalogue
from . import job
from .finding import Check, Judgement
from .judge import judge

MOST_RETRIES = 3


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="ddp-")).resolve()  # short, because sockets may be made in it
    try:
        yield folder
    finally:
        for work in folder.glob("layers/*/work/work"):  # the kernel leaves these without any permission
            with contextlib.suppress(OSError):
                os.chmod(work, 0o700)
        shutil.rmtree(folder, ignore_errors=True)


def _once(command: Sequence[str], steps: int, timeout: float, fixes: Sequence[str]) -> Judgement:
    with _scratch() as folder:
        return judge(job.run(command, folder, steps, timeout, fixes), folder, timeout)


def _fixes_for(judgement: Judgement) -> list[str]:
    bugs = [(finding, catalogue.find(finding.bug)) for finding in judgement.findings if finding.bug]
    return [finding.fix or bug.id for finding, bug in bugs if finding.fix or bug.fix]


def check(command: Sequence[str], steps: int, timeout: float, say: Callable[[str], None]) -> Check:
    say(f"watching up to {steps} optimizer steps")
    first = latest = _once(command, steps, timeout, ())
    fixes: tuple[str, ...] = ()
    for _ in range(MOST_RETRIES):  # one bug can hide the next
        more = tuple(dict.fromkeys([*fixes, *_fixes_for(latest)]))
        if more == fixes:
            break
        fixes = more
        say(f"running again with the fix for {' and '.join(fixes)}")
        latest = _once(command, steps, timeout, fixes)
    return Check(tuple(command), first, fixes, latest if fixes else None)
