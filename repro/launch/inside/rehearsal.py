"""What differs on a GPU and can be had on a CPU. It rehearses no NCCL, no streams and no GPU rounding."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any, Callable, Mapping

VARIABLE = "DDP_REPRO_REHEARSAL"
# The autograd engine hands a backward to its thread pool once it is nested more than 60 deep. One level more keeps
# Python's state alive on that thread, as it is on a GPU's: without it, the error of a hook is lost.
_DEPTH = 62


def wanted(environ: Mapping[str, str] = os.environ) -> bool:
    return environ.get(VARIABLE) == "1"


def move_backward_to_a_worker_thread() -> None:
    """CUDA runs backward on a thread of its own, which has none of the caller's frames or thread-local values."""
    import torch

    # Private, from torch 2.3. backward() and grad() both end in it.
    run = getattr(torch.autograd, "_engine_run_backward", None)
    if run is None:
        raise RuntimeError(f"a rehearsal needs torch 2.3 or later, and this is {torch.__version__}. Unset {VARIABLE}.")

    @functools.wraps(run)
    def _engine_run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        backward = functools.partial(run, outputs, *args, **kwargs)
        if torch._C._current_graph_task_id() != -1:  # a reentrant backward stays on its thread, on a GPU too
            return backward()
        threads = set()
        roots = [output for output in outputs if isinstance(output, torch.Tensor) and output.requires_grad]
        hooks = [root.register_hook(lambda _: threads.add(threading.get_ident())) for root in roots]
        try:
            result = _deeply_nested(backward, run)
        finally:
            for hook in hooks:
                hook.remove()
        if threading.get_ident() in threads:
            raise RuntimeError(f"the rehearsal cannot move backward to a worker thread on torch {torch.__version__}")
        return result

    torch.autograd._engine_run_backward = _engine_run_backward


def _deeply_nested(backward: Callable[[], Any], run: Callable[..., Any]) -> Any:
    import torch

    results, errors = [], []

    def descend(depth: int) -> None:
        if not depth:
            try:
                results.append(backward())
            except Exception as error:  # raised again outside, without the frames of the nest
                errors.append(error)
            return
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        leaf.register_hook(lambda _: descend(depth - 1))
        run((leaf,), (torch.zeros_like(leaf),), False, False, (), allow_unreachable=True, accumulate_grad=True)

    descend(_DEPTH)
    if errors:
        raise errors[0]
    return results[0]


def give_accelerate_a_scaler() -> None:
    """accelerate, and the HF Trainer through it, ignore fp16 on a CPU. This sets what they set on a GPU."""
    import torch
    from accelerate import Accelerator

    build = Accelerator.__init__

    @functools.wraps(build)
    def __init__(accelerator: Any, *args: Any, **kwargs: Any) -> None:
        build(accelerator, *args, **kwargs)
        if accelerator.mixed_precision == "fp16" and accelerator.scaler is None:
            options = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler else {}
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", **options)

    Accelerator.__init__ = __init__
