"""A search's folder: each run's log, and the results so far, from which an interrupted search resumes."""

from __future__ import annotations

import contextlib
import fcntl
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from .cache import JSON, UNREADABLE, key_of
from .environments import Builder
from .trial import Trial

KEPT_SEARCHES = 50  # an answer names its logs, which should outlast weeks of work but not pile up for ever


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = folder / "unfinished.jsonl"
        self.earlier = dict(self._read())

    def new_log(self, name: str) -> Path:
        number = 1
        while (log := self.folder / f"{name}-{number}.log").exists():
            number += 1
        return log

    def add(self, name: str, trial: Trial) -> None:
        with self._file.open("a") as file:
            # The newline comes first, to end a line that a kill cut short.
            file.write("\n" + JSON.dumps([name, trial]))

    def finish(self) -> None:
        """Forget the results: the same search may next be asked about code that has changed."""
        self._file.unlink(missing_ok=True)

    def _read(self) -> Iterator[tuple[str, Trial]]:
        if not self._file.exists():
            return
        for line in self._file.read_bytes().splitlines():
            with contextlib.suppress(*UNREADABLE):
                yield JSON.loads(line, tuple[str, Trial])


@contextlib.contextmanager
def journal(builder: Builder, identity: object) -> Iterator[Journal]:
    """``identity`` is all that the results depend on, as JSON. The journal is finished if the block does not raise."""
    cache, progress, sources = builder.cache, builder.progress, builder.index.sources
    key = key_of(json.dumps([identity, sources.indexes, sources.links]))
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
