"""A search's folder: each run's log, and the results so far, from which an interrupted search resumes."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import fcntl
import hashlib
import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from .environments import Builder
from .trial import Mishap, Purpose, Result, Seen, Trial

KEPT_SEARCHES = 50


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = folder / "unfinished.jsonl"
        self.earlier = dict(self._read())

    def new_log(self, name: str) -> Path:
        logs = (self._folder / f"{name}-{number}.log" for number in itertools.count(1))
        return next(log for log in logs if not log.exists())

    def add(self, name: str, trial: Trial) -> None:
        with self._file.open("a") as file:
            # The newline comes first, to end a line that a kill cut short.
            file.write("\n" + json.dumps([name, dataclasses.asdict(trial)], default=str))

    def finish(self) -> None:
        """Forget the results: the same search may next be asked about code that has changed."""
        self._file.unlink(missing_ok=True)

    def _read(self) -> Iterator[tuple[str, Trial]]:
        for line in self._file.read_text(errors="replace").splitlines() if self._file.exists() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                name, fields = json.loads(line)
                fields["date"] = fields["date"] and datetime.date.fromisoformat(fields["date"])
                seen = fields["seen"]
                mishap = seen["mishap"] and Mishap(seen["mishap"])
                fields["seen"] = Seen(Result(seen["result"]), seen["detail"], seen["error"], mishap)
                yield name, Trial(**{**fields, "purpose": Purpose(fields["purpose"]), "log": Path(fields["log"])})


@contextlib.contextmanager
def journal(builder: Builder, identity: object) -> Iterator[Journal]:
    """``identity`` is all that the results depend on, as JSON. The journal is finished if the block does not raise."""
    cache, progress, sources = builder.cache, builder.progress, builder.index.sources
    key = hashlib.sha256(json.dumps([identity, sources.indexes, sources.links]).encode()).hexdigest()[:16]
    with cache.lock(key, fcntl.LOCK_EX, lambda: progress("waiting for another command that runs the same search")):
        folder = cache.search_folder(key)
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # another command is tidying too
            for old in sorted(cache.searches(), key=lambda each: each.stat().st_mtime)[:-KEPT_SEARCHES]:
                with contextlib.suppress(BlockingIOError), cache.lock(old.name, fcntl.LOCK_EX):
                    shutil.rmtree(old)
        opened = Journal(folder)
        yield opened
        opened.finish()
