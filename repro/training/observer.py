"""Records what really happened in a rank, so that a cell can prove that its settings took effect."""

from __future__ import annotations

from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .recorder import Recorder
from .workload import Workload


def _collectives() -> int | None:
    """How many the default group has run. The counter is private, and not every backend keeps it."""
    try:
        return int(dist.group.WORLD._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None


class Observer:
    """Writes a ``backward`` event for each backward, and a ``settings`` event at the end."""

    def __init__(self, workload: Workload, recorder: Recorder) -> None:
        self._workload, self._trace = workload, recorder.trace
        self._ddp: Any = None
        self._dtypes: set[str] = set()
        self._module_calls = self._engine_calls = 0
        for module in workload.model.modules():
            if not any(module.children()) and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(self._count_call)
                module.register_forward_hook(self._note_dtype)
        recorder.patches.around(DistributedDataParallel, "forward", self._note_wrapper)
        recorder.patches.around(torch.Tensor, "backward", self._backward)
        recorder.patches.around(torch.autograd, "backward", self._count_engine_call)

    def _count_call(self, module: Any, inputs: Any) -> None:
        self._module_calls += 1

    def _note_dtype(self, module: Any, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if isinstance(output, torch.Tensor) and output.is_floating_point():
            self._dtypes.add(str(output.dtype).replace("torch.", ""))

    def _note_wrapper(self, original: Callable[..., Any], ddp: Any, *args: Any, **kwargs: Any) -> Any:
        self._ddp = ddp
        return original(ddp, *args, **kwargs)

    def _count_engine_call(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._engine_calls += 1
        return original(*args, **kwargs)

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._module_calls = self._engine_calls = 0
        before = _collectives()
        original(*args, **kwargs)
        after = _collectives()
        gradients = [p.grad for p in self._workload.parameters() if p.grad is not None]
        self._trace.event(
            "backward",
            collectives=None if before is None or after is None else after - before,
            recomputed=self._module_calls > 0,
            reentered=self._engine_calls > 1,
            # Equal on all ranks after a sync, and otherwise not: a proof that needs no private counter.
            fingerprint=repr(sum(float(gradient.norm()) for gradient in gradients)),
        )

    def finish(self) -> None:
        ddp, wrapped = self._ddp, self._ddp is not None
        self._trace.event(
            "settings",
            dtypes=sorted(self._dtypes),
            world_size=wrapped and dist.get_world_size(ddp.process_group),
            static_graph=wrapped and ddp.static_graph,
            find_unused_parameters=wrapped and ddp.find_unused_parameters,
            # Private, from torch 1.10 on. The logging data has the sizes only after a sampled iteration.
            buckets=wrapped and len(ddp.reducer._get_zeros_like_grad_buckets()),
        )
