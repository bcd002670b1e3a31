"""What one run of a block computed, and from what: enough to stash its weights, and to compare two runs."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable

import torch

from .stash import TORCH_RELEASE, Stash, is_dense, is_weight, unobserved

_Mode: Any = contextlib.nullcontext  # before torch 2.0 a trace stays empty
if TORCH_RELEASE >= (2, 0):
    from torch.utils._python_dispatch import TorchDispatchMode as _Mode  # type: ignore[no-redef]
    from torch.utils.weak import WeakIdKeyDictionary

_BINS = 251  # a prime, so that the rows of a matrix do not all fall into the same bins


def flattened(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in flattened(item)]
    return [value]


def checksum(tensor: Any) -> tuple[float, ...] | None:
    """A few sums, which move by about the same fraction as the tensor does. None if its values cannot be read."""
    tensor = getattr(tensor, "_local_tensor", tensor)  # of a DTensor
    if not torch.is_tensor(tensor) or not is_dense(tensor):
        return None
    with unobserved():
        values = tensor.detach().reshape(-1)
        values = (values.real + values.imag if values.is_complex() else values).float()
        values = values.masked_fill(~torch.isfinite(values), 0)
        return tuple(torch.cat([values, values.new_zeros(-len(values) % _BINS)]).view(-1, _BINS).sum(0).tolist())


def _precision_of(tensor: Any) -> float:
    return torch.finfo(tensor.dtype).eps if tensor.dtype in (torch.float16, torch.bfloat16) else 0.0


class OperatorTrace(_Mode):
    """Operands are named by value if they come from outside the block, and None if the block has computed them."""

    supports_higher_order_operators = True

    def __init__(self, forward: OperatorTrace | None = None) -> None:
        super().__init__()
        self.operators: list[Any] = []
        self.operands: list[Any] = []
        self.stashes: list[Stash] = []
        self.precision = torch.finfo(torch.float32).eps  # the coarsest so far; checksums are no finer
        self.is_forward, self.is_complete = forward is None, TORCH_RELEASE >= (2, 0)
        self.names: Any = WeakIdKeyDictionary() if self.is_complete else {}
        # By id. They hold even if the block writes to one.
        self.weight_names: dict[int, Any] = forward.weight_names if forward else {}

    def name(self, value: Any) -> Any:
        if not torch.is_tensor(value):
            return value if isinstance(value, (int, float, str)) else None
        if id(value) in self.weight_names:
            return self.weight_names[id(value)]
        if value not in self.names:
            is_cast = type(value.grad_fn).__name__ == "ToCopyBackward0"
            source: Any = value.grad_fn.next_functions[0][0] if is_cast else None
            if hasattr(source, "variable"):  # autocast reads its cached cast in place of the weight
                return self.name(source.variable)
            self.names[value] = checksum(value)
            self.is_complete &= is_dense(value) or not value.numel()
            if self.is_forward and is_weight(value):
                self.stashes.append(Stash(value))
                self.weight_names[id(value)] = self.names[value]
        return self.names[value]

    def record(self, operator: Any, operands: list[Any], result: Any) -> None:
        # How many of these two run depends on the grad mode and on autocast's cache, so they only pass a name on.
        passes_on = operator in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default)
        tensors = list(filter(torch.is_tensor, flattened(result)))
        for tensor in tensors:
            self.names[tensor] = operands[0] if passes_on else None
            self.precision = max(self.precision, _precision_of(tensor))
        if tensors and not passes_on:
            self.operators.append(operator)
            self.operands.append(operands)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = [self.name(value) for value in flattened([args, list((kwargs or {}).values())])]
        result = operator(*args, **(kwargs or {}))
        self.record(operator, operands, result)
        return result

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would step aside, and raise under fullgraph=True

    def tolerance(self, again: OperatorTrace, result: Any, may_stop_early: bool) -> float:
        """By what fraction a result of the recomputation may differ from this forward's."""
        steps = len(again.operators) if may_stop_early and again.operators else None
        if self.is_complete and self.operators and again.operators == self.operators[:steps]:
            # The same work on the same operands differs only as it does without the fix: by kernels that are not
            # deterministic, or by the block's own state, as with spectral norm.
            if again.operands == self.operands[:steps]:
                return math.inf
            if again.precision == self.precision:  # a checkpoint written by hand may leave autocast out
                return 0.0
        # torch picks other kernels without gradients. Half of the digits leave ample room for their rounding.
        return math.sqrt(max(self.precision, _precision_of(result)))


def trace_inductor_graph(original: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
    """No mode sees Inductor's kernels, so each of its graphs is recorded as one operator."""
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    traces = [(mode, list(map(mode.name, inputs))) for mode in modes if isinstance(mode, OperatorTrace)]
    with unobserved() if traces else contextlib.nullcontext():
        result = original(graph, inputs)
    for trace, operands in traces:
        trace.record(id(graph), operands, result)
    return result
