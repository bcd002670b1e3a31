"""What a process tells the controller: its trace, a heartbeat with its stack, and how it ended.

The files are named by process id: ``PID.trace`` and ``PID.bin``, ``PID.heartbeat``, ``PID.end`` and ``PID.fault``.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import faulthandler
import fcntl
import gc
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from types import FrameType
from typing import Any, Callable, Iterable, Iterator

from ...core.events import Event
from ...core.events.process import End, Error, Frame, Heartbeat, Membership, Place, ProbeError, Status
from ...core.trace import TraceWriter, encode
from . import places

HEARTBEAT_SECONDS = 0.25  # often enough to know where a killed rank was, and too seldom to look like work
LOCK = "controller.lock"
_LONGEST_MESSAGE = 8000  # DDP's longest errors fit, and a printed tensor does not flood the report
_LONGEST_TROUBLE = 300  # it is quoted within one sentence
_MOST_CAUSES = 10  # a chain can be a circle


def _place(walk: Iterable[tuple[FrameType, int]]) -> Place:
    """``walk`` goes from the outermost frame inwards."""
    kept = []
    for frame, line in walk:
        if not places.ours(frame.f_code.co_filename):
            kept.append(Frame(str(frame.f_code.co_filename), line or 0, str(frame.f_code.co_name)))
    return Place(tuple(kept), places.choose((frame.file, frame.line) for frame in reversed(kept)))


def _stack(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_stack(frame))[::-1] if frame else []


def _stack_of(thread: int) -> Place:
    """No frame may stay in a variable: one's own would make a cycle, which keeps the script's tensors alive."""
    return _place(_stack(sys._current_frames().get(thread)))


def _current_place(thread: int) -> Place:
    """On a GPU, autograd's own threads run the backward while the script's waits. Their stacks continue its stack."""
    place = _stack_of(thread)
    if "backward" not in place.collective:
        return place
    of_python = {each.ident for each in threading.enumerate() if not isinstance(each, threading._DummyThread)}
    others = [_stack_of(other) for other in sys._current_frames().keys() - of_python - {thread}]
    continued = [Place(place.frames + other.frames, other.location or place.location) for other in others]
    return min(continued, key=lambda each: bool(each.collective), default=place)  # one that works, if any does


def _causes(error: BaseException) -> str:
    """Libraries wrap the error of a socket in several of their own."""
    lines = []
    for _ in range(_MOST_CAUSES):
        cause = error.__cause__ or error.__context__
        if cause is None:
            break
        lines.append(f"{type(cause).__name__}: {cause}"[:_LONGEST_TROUBLE])
        error = cause
    return "\n".join(lines)


def _under_fsdp2() -> bool:
    if "torch.distributed.fsdp" not in sys.modules:  # this module must not be the one that imports torch
        return False
    from ...record.strategies import fsdp2

    return fsdp2.in_use()


def _describe(error: BaseException, when: float) -> Error:
    walk = list(traceback.walk_tb(error.__traceback__))
    callers = _stack(walk[0][0].f_back) if walk else []
    number = getattr(error, "errno", None)
    number = int(number) if isinstance(number, int) else None
    message = str(str(error)[:_LONGEST_MESSAGE])
    return Error(type(error).__name__, message, _place(callers + walk), when, number, _causes(error), _under_fsdp2())


@contextlib.contextmanager
def _no_collection_on_torch_1() -> Iterator[None]:
    """There, a garbage collection on our thread can clear a live tensor that the script's thread is using in C++."""
    pause = gc.isenabled() and str(getattr(sys.modules.get("torch"), "__version__", "")).startswith("1.")
    if pause:
        gc.disable()
    try:
        yield
    finally:
        if pause:
            gc.enable()


class RankJournal:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.trace: Any = None
        self._status: dict[str, Any] = {"progress": 0}  # Status's fields; several threads update them
        self.on_finish: Callable[[], None] = lambda: None
        self._owner = 0
        self._ahead = 0
        self._beating = 0
        self._ended = 0
        self._once: dict[object, Event] = {}

    @property
    def active(self) -> bool:
        """Whether this process is a rank. A rank's forked DataLoader worker is not."""
        return self._owner == os.getpid()

    @property
    def ahead(self) -> bool:
        return self._ahead == os.getpid()

    def go_ahead(self, on_finish: Callable[[], None]) -> None:
        """Stop watching, and let the script run on. Whatever becomes of it from here is not held against it."""
        self._owner, self._ahead, self.on_finish = 0, os.getpid(), on_finish
        self.advance(parked=True, ahead=True, experimenting=False)

    def join(self, rank: int, world: int) -> None:
        if not self.active:
            self.trace = TraceWriter(self.folder, str(os.getpid()))
            self._owner = os.getpid()
            self._status["membership"] = Membership(rank, world, time.time())
            for event in self._once.values():  # those from before there was a trace to write to
                self.write(event)
            if not faulthandler.is_enabled():
                faulthandler.enable(os.open(self.folder / f"{self._owner}.fault", os.O_WRONLY | os.O_CREAT), False)
            self.beat()

    def write(self, event: Event) -> None:
        if self.active:
            self.trace.write(event)

    def write_once(self, event: Event, key: object = None) -> None:
        """Only the first with this key, or the first of equal events. It is kept until the process is a rank."""
        if self._once.setdefault(key or event, event) is event:
            self.write(event)

    def advance(self, **status: Any) -> None:
        """Note progress, and any fields of ``Status`` that it changes."""
        self._status.update(status, progress=self._status["progress"] + 1, advanced=time.time())

    @contextlib.contextmanager
    def watching(self, subject: str) -> Iterator[None]:
        """A failure to observe must not become the script's crash. It makes the verdict inconclusive."""
        try:
            yield
        except Exception as error:
            self.missed(subject, error)

    def missed(self, subject: str, error: Exception) -> None:
        self.write_once(ProbeError(subject, f"{type(error).__name__}: {error}"[:_LONGEST_TROUBLE]), key=subject)

    def _replace(self, suffix: str, record: Heartbeat | End) -> None:
        draft = self.folder / f"{os.getpid()}.{threading.get_ident()}.draft"
        with contextlib.suppress(OSError):  # the controller has gone, and its folder too
            draft.write_bytes(encode(record))
            draft.replace(self.folder / f"{os.getpid()}.{suffix}")

    def beat(self, thread: int | None = None) -> None:
        self._replace("heartbeat", Heartbeat(Status(**self._status), _current_place(thread or threading.get_ident())))

    def start_heartbeat(self) -> None:
        if self._beating != os.getpid():
            self._beating = os.getpid()
            threading.Thread(target=self._heartbeat, args=(threading.get_ident(),), daemon=True).start()

    def _heartbeat(self, thread: int) -> None:
        while self._controller_lives():
            with _no_collection_on_torch_1():
                self.beat(thread)
            time.sleep(HEARTBEAT_SECONDS)
        signal.raise_signal(signal.SIGKILL)  # os.kill waits for the supervisor, which may be dead

    def _controller_lives(self) -> bool:
        try:
            with open(self.folder / LOCK, "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except OSError as error:
            return error.errno != errno.ENOSYS or os.path.exists("/")  # with the supervisor dead, file calls fail
        return False

    def park(self) -> None:
        """Wait to be killed. An exit would break the peers' last collective, and run the script's clean-up."""
        self.start_heartbeat()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        self.advance(parked=True, ahead=False, experimenting=False)
        while True:
            time.sleep(3600)

    def raised(self, error: BaseException, final: bool) -> None:
        """An error that is not ``final`` may still be caught. It is written now, as a peer's end may kill us."""
        if self.ahead:
            self.park()
        if self._ended == os.getpid():
            return
        first = getattr(error, "_ddp_repro_time", time.time())
        with contextlib.suppress(Exception):
            error._ddp_repro_time = first  # type: ignore[attr-defined]
        self._replace("end", End(Status(**self._status), final, _describe(error, first)))
        self._ended = os.getpid() if final else 0

    def _finished(self) -> None:
        if (self.active or self.ahead) and self._ended != os.getpid():
            self.on_finish()
            self._ended = os.getpid()
            self._replace("end", End(Status(**self._status), final=True))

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
                if status and (self.active or self.ahead):
                    self.raised(leaving, final=True)
                raise

        def _bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
            run = process.run

            def run_and_report() -> None:
                try:
                    run()
                except BaseException as error:  # a distributed checkpoint's error is no Exception
                    if (self.active or self.ahead) and not isinstance(error, (SystemExit, KeyboardInterrupt)):
                        self.raised(error, final=True)
                    raise
                finally:
                    self._finished()  # a forked child skips atexit

            process.run = run_and_report
            return bootstrap(process, *args, **kwargs)

        sys.excepthook, sys.exit = excepthook, exit
        BaseProcess._bootstrap = _bootstrap  # type: ignore[attr-defined]
        atexit.register(self._finished)
