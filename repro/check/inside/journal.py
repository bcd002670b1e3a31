"""What a process tells the controller: its trace, a pulse with its stack, and how it ended.

The files are named by process id: ``PID.jsonl`` and ``PID.bin``, ``PID.pulse``, ``PID.end`` and ``PID.fault``.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import fcntl
import json
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from types import FrameType
from typing import Any, Iterable, Iterator

from ...trace import TraceWriter
from . import places

PULSE_SECONDS = 0.25
LOCK = "controller.lock"


def _stack(walk: Iterable[tuple[FrameType, int]]) -> dict[str, Any]:
    """``walk`` goes from the outermost frame inwards."""
    kept = [(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walk]
    kept = [frame for frame in kept if not places.ours(frame[0])]
    return {"frames": kept, "location": places.choose((file, line) for file, line, _ in reversed(kept))}


class Journal:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.trace: Any = None
        self.state: dict[str, Any] = {"progress": 0}
        self._owner = 0
        self._pulsing = 0
        self._ended = 0
        self._troubles: set[str] = set()

    @property
    def active(self) -> bool:
        """Whether this process is a rank. A rank's forked DataLoader worker is not."""
        return self._owner == os.getpid()

    def join(self, rank: int, world: int) -> None:
        if not self.active:
            self.trace = TraceWriter(self.folder, str(os.getpid()))
            self._owner = os.getpid()
            self.state.update(rank=rank, world=world, joined=time.time())
            if not faulthandler.is_enabled():
                faulthandler.enable(os.open(self.folder / f"{self._owner}.fault", os.O_WRONLY | os.O_CREAT), False)
            self.beat()

    def event(self, kind: str, **values: Any) -> None:
        if self.active:
            self.trace.event(kind, **values)

    def advance(self, **state: Any) -> None:
        self.state.update(state, progress=self.state["progress"] + 1)

    @contextlib.contextmanager
    def watching(self, subject: str) -> Iterator[None]:
        """A failure to observe must not become the script's crash. It makes the verdict inconclusive."""
        try:
            yield
        except Exception as error:
            if subject not in self._troubles:
                self._troubles.add(subject)
                self.event("blind", subject=subject, error=f"{type(error).__name__}: {error}"[:300])

    def _write(self, suffix: str, record: dict[str, Any]) -> None:
        draft = self.folder / f"{os.getpid()}.{threading.get_ident()}.draft"
        with contextlib.suppress(OSError):  # the controller has gone, and its folder too
            draft.write_text(json.dumps({**self.state, **record, "time": time.time()}), encoding="utf-8")
            draft.replace(self.folder / f"{os.getpid()}.{suffix}")

    def beat(self, thread: int | None = None) -> None:
        frame = sys._current_frames().get(thread or threading.get_ident())
        walk = reversed(list(traceback.walk_stack(frame))) if frame else ()
        self._write("pulse", {**_stack(walk), "cpu": time.process_time()})

    def start_pulse(self) -> None:
        if self._pulsing != os.getpid():
            self._pulsing = os.getpid()
            threading.Thread(target=self._pulse, args=(threading.get_ident(),), daemon=True).start()

    def _pulse(self, thread: int) -> None:
        while self._controller_lives():
            self.beat(thread)
            time.sleep(PULSE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    def _controller_lives(self) -> bool:
        try:
            with open(self.folder / LOCK, "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except OSError:
            return True
        return False

    def park(self, reason: str) -> None:
        """Wait to be killed. An exit would break the peers' last collective, and run the script's clean-up."""
        self.start_pulse()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        self.advance(parked=reason)
        while True:
            time.sleep(3600)

    def raised(self, error: BaseException, final: bool) -> None:
        """An error that is not ``final`` may still be caught. It is written now, as a peer's end may kill us."""
        if self._ended == os.getpid():
            return
        walk = list(traceback.walk_tb(error.__traceback__))
        callers = list(traceback.walk_stack(walk[0][0].f_back))[::-1] if walk and walk[0][0].f_back else []
        first = getattr(error, "_ddp_repro_time", time.time())
        with contextlib.suppress(Exception):
            error._ddp_repro_time = first  # type: ignore[attr-defined]
        record = {"type": type(error).__name__, "message": str(error)[:8000], "errno": getattr(error, "errno", None)}
        self._write("end", {**_stack(callers + walk), **record, "final": final, "raised": first})
        self._ended = os.getpid() if final else 0

    def _finished(self) -> None:
        if self.active and self._ended != os.getpid():
            self._ended = os.getpid()
            self._write("end", {"final": True})

    def catch_endings(self) -> None:
        from multiprocessing.process import BaseProcess

        show, leave, bootstrap = sys.excepthook, sys.exit, BaseProcess._bootstrap  # type: ignore[attr-defined]

        def excepthook(kind: Any, error: BaseException, trace: Any) -> None:
            self.raised(error, final=True)
            show(kind, error, trace)

        def exit(status: Any = None) -> Any:
            # mp.spawn and Hydra turn the script's error into an exit status.
            error = sys.exc_info()[1]
            if status and isinstance(error, Exception):
                self.raised(error, final=True)
            try:
                leave(status)
            except SystemExit as leaving:
                if status and self.active:
                    self.raised(leaving, final=True)
                raise

        def _bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
            run = process.run

            def run_and_report() -> None:
                try:
                    run()
                except Exception as error:
                    if self.active:
                        self.raised(error, final=True)
                    raise
                finally:
                    self._finished()  # a forked child skips atexit

            process.run = run_and_report
            return bootstrap(process, *args, **kwargs)

        sys.excepthook, sys.exit = excepthook, exit
        BaseProcess._bootstrap = _bootstrap  # type: ignore[attr-defined]
        atexit.register(self._finished)
