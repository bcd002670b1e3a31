"""The life of one rank: read its context, join the group, call the function, report, and wait to be ended."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import multiprocessing
import os
import pickle
import resource
import signal
import sys
import tempfile
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path
from typing import Any

from . import rehearsal
from .job import PICKLE_PROTOCOL, STACK_SIGNAL, Raised, RankContext, RankFiles, Store

_PUBLISH_SECONDS = 0.5  # far below any timeout
_context: RankContext | None = None
# If DDP's reducer holds the last reference to a gloo group, freeing it can deadlock on the GIL.
_groups: list[Any] = []


def rank_context() -> RankContext:
    """This rank's number, device and folder."""
    assert _context, "not inside a rank"
    return _context


def open_store(store: Store, timeout: float) -> Any:
    import torch.distributed as dist

    client = dist.TCPStore(store.host, store.port, is_master=False, timeout=timedelta(seconds=timeout))
    return dist.PrefixStore(store.prefix, client)


def _short_name(folder: Path) -> str:
    """Sockets are made in it, and the path of a socket holds only 108 bytes."""
    if len(os.fsencode(folder)) < 64 or sys.platform != "linux":
        return str(folder)
    return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}"


def _adopt_environment(files: RankFiles) -> None:
    """Replace what froze when the server started with the controller's state of now."""
    os.environ.clear()
    os.environ.update(rank_context().environ)
    os.chdir(rank_context().cwd)
    path = rank_context().path
    if path is not None:
        sys.path[:] = path
        importlib.invalidate_caches()
    tempfile.tempdir = None
    # DataLoader workers make a temporary folder, which a killed rank would leave behind.
    multiprocessing.current_process()._config["tempdir"] = _short_name(files.folder)  # type: ignore[attr-defined]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for name in ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning"):
        utilities = sys.modules.get(f"{name}.utilities.rank_zero")
        if utilities:  # Lightning reads its rank once, at import
            utilities.rank_zero_only.rank = rank_context().rank
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def _forget_device_count() -> None:
    """An import in the server may have counted the GPUs before this rank's were narrowed (pytorch issue 95073)."""
    import torch

    if hasattr(torch.cuda.device_count, "cache_clear"):  # up to torch 2.3
        torch.cuda.device_count.cache_clear()


def _prepare_torch() -> None:
    import torch

    _forget_device_count()
    torch.default_generator.seed()  # or every fork would draw the same numbers
    threads = os.environ.get("OMP_NUM_THREADS", "")
    torch.set_num_threads(max(1, int(threads)) if threads.isdigit() else 1)
    if hasattr(torch.distributed, "set_debug_level_from_env"):
        torch.distributed.set_debug_level_from_env()
    if rank_context().device != "cpu":
        torch.cuda.set_device(rank_context().device)
        # TF32 keeps ten bits of mantissa, far below what parity needs.
        torch.backends.cuda.matmul.allow_tf32 = False
        torch._C._set_cudnn_allow_tf32(False)  # torch's own test modules freeze the public flag
    elif rehearsal.wanted():
        rehearsal.move_backward_to_a_worker_thread()


def _join_group(files: RankFiles) -> None:
    import torch.distributed as dist

    job, rank = rank_context().job, rank_context().rank
    group_timeout = job.timeout + 60  # the controller's timeout must fire first: it collects the stacks
    if job.store:
        store = open_store(job.store, group_timeout)
    else:  # a file, because ports collide between parallel jobs
        # As bytes, because torch refuses a string whose accents the locale could not decode.
        store = dist.FileStore(os.fsencode(files.folder / "store"), job.world_size)
    timeout = timedelta(seconds=group_timeout)
    dist.init_process_group(job.backend, store=store, rank=rank, world_size=job.world_size, timeout=timeout)
    _groups.append(dist.group.WORLD)
    if job.backend == "nccl":
        threading.Thread(target=_publish_collectives, args=(files.collectives,), daemon=True).start()


def collectives_begun() -> int | None:
    """By the default group. The counter is private, and not every backend keeps it."""
    import torch.distributed as dist

    try:
        return int(dist.group.WORLD._get_sequence_number_for_group())
    except (AttributeError, RuntimeError, ValueError):
        return None


def _positions() -> dict[int, tuple[Any, int]]:
    """The instruction that each other thread is at. CUDA runs backward on a thread of its own."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return {thread: (frame.f_code, frame.f_lasti) for thread, frame in frames.items()}


def _publish_collectives(path: Path) -> None:
    """NCCL's calls return at once, so no stack shows who waits. The rank that has begun fewest keeps the others.

    The count is written whenever the rank has moved, so the file stops growing in a deadlock.
    """
    last = None
    while True:
        time.sleep(_PUBLISH_SECONDS)
        count = collectives_begun()
        now = count, _positions()
        if now != last:
            last = now
            with contextlib.suppress(OSError), path.open("a") as file:
                print(count, file=file)


def _dumps(value: object) -> bytes:
    # cloudpickle, where the call needed it, maps classes that came by value back to the controller's own.
    try:
        return sys.modules.get("cloudpickle", pickle).dumps(value, PICKLE_PROTOCOL)
    except Exception:
        return importlib.import_module("cloudpickle").dumps(value, PICKLE_PROTOCOL)


def _call(files: RankFiles) -> bytes:
    _adopt_environment(files)
    _prepare_torch()
    job = rank_context().job
    if job.modules:
        from . import rewriting

        rewriting.install(dict(job.modules))
    function, args = pickle.loads(job.call)
    if job.group:
        _join_group(files)
    value = function(*args)
    try:
        return _dumps(value)
    except Exception as error:
        advice = "Return plain data or CPU tensors."
        raise pickle.PicklingError(f"the rank's result cannot be pickled ({error}). {advice}") from None


def _describe(error: BaseException) -> Raised:
    now = time.time()
    message, pickled = "(the exception cannot be printed)", None
    with contextlib.suppress(Exception):
        message = str(error)
    with contextlib.suppress(Exception):
        pickled = _dumps(error)
    frames = error.__traceback__
    while (
        frames and frames.tb_next and os.path.dirname(frames.tb_frame.f_code.co_filename) == os.path.dirname(__file__)
    ):
        frames = frames.tb_next
    kind = type(error).__name__
    if any(base.__name__ == "OutcomeException" for base in type(error).__mro__):
        kind = f"pytest.{kind}"
    return Raised(kind, message, "".join(traceback.format_exception(type(error), error, frames)), now, pickled)


def main(folder: Path, rank: int, status: int) -> None:
    global _context
    files, pid = RankFiles(folder, rank), os.getpid()
    os.set_inheritable(status, False)
    stacks = os.open(files.stack, os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stacks)
    faulthandler.register(STACK_SIGNAL, stacks)
    _context = pickle.loads(files.context.read_bytes())
    result: bytes | Raised
    try:
        result = _call(files)
    except BaseException as error:
        result = _describe(error)
    if os.getpid() != pid:  # the function forked, and this is its child
        os._exit(int(isinstance(result, Raised)))
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    files.result.write_bytes(pickle.dumps(result, PICKLE_PROTOCOL))
    os.write(status, b'["reported"]\n')
    # An exit would close this rank's sockets, and a peer would fail with an error that is not its own.
    while True:
        signal.pause()
