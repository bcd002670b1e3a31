"""Records what really happened in a rank, so that a cell can prove that its settings took effect."""

from __future__ import annotations

import sys
import traceback
from typing import Any, Callable, Sequence

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ...core.events.matrix import BackwardEnded, TrainingEnded, Wrapping
from ...core.trace import Step, Stored, TraceWriter
from ...launch.inside.rank import collectives_begun
from ...record.abridged import AbridgingRecorder
from ...record.interception import is_compiling
from ...record.strategies import fsdp2
from .workload import Workload

_REDUCE_SCATTERS = ("reduce_scatter_tensor", "reduce_scatter_single")  # renamed in torch 2.13


def _is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


class Observer(AbridgingRecorder):
    def __init__(self, trace: TraceWriter, workload: Workload) -> None:
        super().__init__(trace, workload.model)
        self._workload = workload
        self._ddp: Any = None
        self._hook_state: Any = None
        self._dtypes: set[str] = set()
        self._callers: set[str] = set()
        self._steppers: set[str] = set()
        self._module_calls = self._engine_calls = self._graphs = 0
        self._graph_recomputes = False
        self._schedule = self._loader = ""  # the subclasses see these
        self._workers = 0
        self._reductions = {"reduce_scatter": 0, "all_reduce": 0}

    def install(self) -> None:
        super().install()
        for module in self._workload.model.modules():
            if not any(module.children()) and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(self._count_call)
                module.register_forward_hook(self._note_output)
        self.patches.around(DistributedDataParallel, "forward", self._note_wrapper)
        self.patches.around(DistributedDataParallel, "register_comm_hook", self._note_hook)
        self.patches.around(torch.Tensor, "backward", self._backward)
        self.patches.around(torch.autograd, "backward", self._count_engine_call)
        if hasattr(torch, "compile"):
            self.patches.around(torch, "compile", self._compile)

    def store(self, tensor: Any) -> Stored:
        """Whole. Gathering a sharded one is a collective, which every rank reaches here in the same order."""
        return super().store(tensor.full_tensor() if _is_sharded(tensor) else tensor)

    def stepped(self, optimizer: Any, step: Step) -> None:
        self._steppers.add(type(optimizer).__name__)

    def _build_optimizer(self, original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        if not self.parameters:  # not before, as sharding replaces them
            self.watch(self._workload.model)
            if self._mesh is not None:
                self._count_reductions()
        super()._build_optimizer(original, optimizer, *args, **kwargs)

    @property
    def _mesh(self) -> Any:
        return getattr(next(iter(self.parameters.values()), None), "device_mesh", None)

    # The forward. A hook that the compiler traced would become a part of the graph.

    def _count_call(self, module: Any, inputs: Any) -> None:
        if not is_compiling():
            self._module_calls += 1

    def _note_output(self, module: Any, inputs: Any, output: Any) -> None:
        if not is_compiling():
            self._note_dtype(output[0] if isinstance(output, tuple) and output else output)

    def _note_dtype(self, value: Any) -> None:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            self._dtypes.add(str(value.dtype).replace("torch.", ""))

    def _note_wrapper(self, original: Callable[..., Any], ddp: Any, *args: Any, **kwargs: Any) -> Any:
        self._ddp = ddp
        return original(ddp, *args, **kwargs)

    def _note_hook(self, original: Callable[..., None], ddp: Any, state: Any, hook: Any) -> None:
        self._hook_state = state
        original(ddp, state, hook)

    def _compile(self, original: Callable[..., Any], function: Any, **options: Any) -> Any:
        backend = torch._dynamo.lookup_backend(options.pop("backend", "inductor"))

        def read_then_compile(graph: Any, inputs: Any) -> Any:
            self._graphs += 1
            for node in graph.graph.nodes:
                self._note_dtype(node.meta.get("example_value"))
                self._graph_recomputes |= "checkpoint" in str(node.target)
            return backend(graph, inputs)

        return original(function, backend=read_then_compile, **options)

    # The backward

    def _count_reductions(self) -> None:
        def count(kind: str) -> Callable[..., Any]:
            def counted(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                self._reductions[kind] += 1
                return original(*args, **kwargs)

            return counted

        self.patches.around(dist, "all_reduce", count("all_reduce"))
        for name in filter(vars(dist).__contains__, _REDUCE_SCATTERS):
            self.patches.around(dist, name, count("reduce_scatter"))

    def _syncs_begun(self) -> int | None:
        """A sharded model also gathers its weights, and HSDP reduces within a replica even under no_sync."""
        if self._mesh is None:
            return collectives_begun()
        return self._reductions["all_reduce" if self._mesh.ndim > 1 else "reduce_scatter"]

    def _count_engine_call(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._engine_calls += 1
        return original(*args, **kwargs)

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._module_calls = self._engine_calls = 0
        before = self._syncs_begun()
        original(*args, **kwargs)
        after = self._syncs_begun()
        for frame, _ in traceback.walk_stack(sys._getframe()):
            module = str(frame.f_globals.get("__name__"))
            self._callers.add(".".join(module.split(".")[:2]))
        ended = BackwardEnded(
            collectives=None if before is None or after is None else after - before,
            fingerprint=self._fingerprint(),
            recomputed=self._module_calls > 0 or self._graph_recomputes,
            reentered=self._engine_calls > 1,
        )
        self.trace.write(ended)

    def _fingerprint(self) -> str:
        if self._mesh is not None:  # each rank holds other shards
            return f"rank {dist.get_rank()}"
        return repr(sum(float(p.grad.norm()) for p in self._workload.parameters() if p.grad is not None))

    # The end

    def finish(self, saved: Sequence[str]) -> None:
        ended = TrainingEnded(
            dtypes=tuple(sorted(self._dtypes)),
            callers=tuple(sorted(self._callers)),
            optimizers=tuple(sorted(self._steppers)),
            compiled_graphs=self._graphs,
            weights=self._weights(),
            wrapping=self._sharding() if self._mesh is not None else self._wrapping(),
            schedule=self._schedule,
            loader=self._loader,
            workers=self._workers,
            saved=tuple(saved),
            compressed=bool(getattr(self._hook_state, "q_memory_dict", None)),
        )
        self.trace.write(ended)

    def _wrapping(self) -> Wrapping:
        ddp = self._ddp
        if ddp is None:
            return Wrapping()
        return Wrapping(
            mesh=(dist.get_world_size(ddp.process_group),),
            # Private, from torch 1.10 on. The logging data has the sizes only after a sampled iteration.
            parts=len(ddp.reducer._get_zeros_like_grad_buckets()),
            comm_hook=ddp._get_ddp_logging_data().get("comm_hook", ""),
            switches={name: value for name, value in vars(ddp).items() if isinstance(value, bool)},
            tensors=ddp._get_ddp_logging_data()["num_parameter_tensors"],
        )

    @property
    def _sharded_root(self) -> Any:
        return self._workload

    def _sharding(self) -> Wrapping:
        units = fsdp2.settings_of_units(self._sharded_root.modules())
        return Wrapping(mesh=tuple(self._mesh.shape), sharded=True, parts=len(units), switches=units[0])
