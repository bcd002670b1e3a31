"""Whether a compiled graph's backward gives the gradient of its forward.

The graph is run once more as it was compiled, and once in eager mode. These runs leave no trace: what the graph may
write to is copied. Its weights are not, and of their gradients only sketches are kept, as the job may fill its GPU.
"""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Any, Callable, Iterator, Sequence

import torch

from ...core.events.reference import GraphChecked, Proof
from .sketch import sketch

# Fused kernels round differently, and TF32 keeps ten bits. In 16 bits, a fused kernel skips most of the roundings.
_BOUND = 1e-2
_LOW_PRECISION_BOUND = 0.15
# Outputs as close as this come from the same random numbers.
_SAME_DRAWS = 1e-5
# A finite difference also steps over kinks such as ReLU's.
_DIFFERENCE_BOUND = 0.1
# Relative to the inputs. Small ones suffer from rounding and large ones from curvature, so the best one counts.
_DISTANCES = (1e-3, 1e-4, 1e-2, 3e-3, 3e-2)
# A gradient that is truly zero is all rounding, so its error is taken against this share of the whole.
_FLOOR = 0.01
# A finite difference needs copies of what it moves: 64 MB in float32. The smallest come first, which every layer has.
_MOST_MOVED = 1 << 24
_SIXTEEN_BITS = (torch.float16, torch.bfloat16)


def _trained(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided


def _norm(tensors: Sequence[Any]) -> float:
    return math.hypot(*(float(tensor.detach().float().norm()) for tensor in tensors))


def _worst_error(seen: Sequence[Any], wanted: Sequence[Any], floor_share: float) -> float:
    floor, errors = floor_share * _norm(wanted), [0.0]
    for one, other in zip(seen, wanted):
        apart = _norm([one.float() - other.float()])
        errors.append(apart and apart / max(_norm([one]), _norm([other]), floor))
    return max(errors) if all(map(math.isfinite, errors)) else math.inf


def uses_16_bits(graph: Any) -> bool:
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    return any(getattr(value, "dtype", None) in _SIXTEEN_BITS for value in values)


def weights_only_read(graph: Any) -> set[int]:
    """The positions of the inputs that are parameters and are not written to. Ask before a backend has run the graph.

    Tracing has counted each write on the stand-in of the input, except one through ``.data``.
    """
    found = set()
    for position, node in enumerate(node for node in graph.graph.nodes if node.op == "placeholder"):
        traced = node.meta.get("example_value")
        through_data = any("data" in f"{user.target} {user.args[1:]}" for user in node.users)
        if isinstance(traced, torch.nn.Parameter) and not traced._version and not through_data:
            found.add(position)
    return found


class GraphComparison:
    """``graph`` holds plain torch calls, and the backend made ``compiled`` of it. ``shared`` inputs need no copy."""

    def __init__(
        self, graph: Any, compiled: Callable[..., Any], inputs: Sequence[Any], shared: set[int], location: str | None
    ) -> None:
        self._graph, self._compiled, self._shared, self._location = graph, compiled, shared, location
        self._inputs = [x.detach().requires_grad_() if _trained(x) else x for x in inputs]
        # Older releases keep the parameters in the graph, and not among its inputs.
        self._leaves = list(filter(_trained, [*self._inputs, *graph.parameters()]))
        self._devices = {x.device for x in inputs if isinstance(x, torch.Tensor) and x.device.type == "cuda"}
        self._directions: dict[int, Any] = {}
        self._drew_random_numbers = False

    def check(self) -> GraphChecked | None:
        """``None`` for a graph without a gradient."""
        outputs = self._run(self._graph, self._inputs)
        if not self._leaves or not any(map(_trained, outputs)):
            return None
        generator = torch.Generator().manual_seed(0)
        for index, output in enumerate(outputs):
            if _trained(output):
                direction = torch.randn(output.shape, generator=generator, device="cpu")
                self._directions[index] = direction.to(output.device) * output.detach().isfinite()
        wanted, wanted_values = self._gradients(outputs, self._leaves, sketch), self._values(outputs)
        outputs = self._run(self._compiled, self._inputs)
        seen, seen_values = self._gradients(outputs, self._leaves, sketch), self._values(outputs)
        if not math.isfinite(_norm(wanted)):
            return GraphChecked(self._location, Proof.NOTHING, obstacle="its gradient is not finite")
        low_precision = uses_16_bits(self._graph)
        bound = _LOW_PRECISION_BOUND if low_precision else _BOUND
        in_values = _worst_error(seen_values, wanted_values, _FLOOR)
        error = max(in_values, _worst_error(seen, wanted, 10 * _FLOOR if low_precision else _FLOOR))
        if error <= bound or in_values <= _SAME_DRAWS or not self._drew_random_numbers:
            return GraphChecked(self._location, Proof.EAGER, error, bound)
        return self._by_finite_difference(bound)

    def _by_finite_difference(self, bound: float) -> GraphChecked:
        """Inductor draws other random numbers than eager does, so the compiled forward is its own reference."""
        leaves, room = [], _MOST_MOVED
        for leaf in sorted(filter(_trained, self._inputs), key=torch.numel):
            room -= leaf.numel()
            if room >= 0:
                leaves.append(leaf)
        whole = self._gradients(self._run(self._compiled, self._inputs), leaves, lambda gradient: gradient)
        gradients = dict(zip(map(id, leaves), whole))
        slope, size, bound = _norm(whole), _norm(leaves), max(bound, _DIFFERENCE_BOUND)
        if not slope or len(self._leaves) != sum(map(_trained, self._inputs)):
            return GraphChecked(self._location, Proof.NOTHING, obstacle="it draws random numbers of its own")
        ratios = []
        for distance in _DISTANCES:
            step = distance * size / slope
            rise = self._height(gradients, step) - self._height(gradients, -step)
            ratios.append(rise / (2 * step * slope**2))
            if abs(ratios[-1] - 1) <= bound:
                return GraphChecked(self._location, Proof.FINITE_DIFFERENCE, abs(ratios[-1] - 1), bound)
        if abs(ratios[0] - ratios[1]) < bound / 4 and ratios[0]:  # the differences have converged, on another slope
            return GraphChecked(self._location, Proof.FINITE_DIFFERENCE, abs(ratios[0] - 1), bound)
        return GraphChecked(self._location, Proof.NOTHING, obstacle="it draws random numbers, and is not smooth")

    def _height(self, gradients: dict[int, Any], step: float) -> float:
        moved = list(self._inputs)
        for position, x in enumerate(moved):
            if id(x) in gradients:
                moved[position] = x.detach().clone().add_(gradients[id(x)], alpha=step).requires_grad_()
        values = self._values(self._run(self._compiled, moved))
        return sum(float((value.double() * along).sum()) for value, along in zip(values, self._directions.values()))

    def _values(self, outputs: Sequence[Any]) -> list[Any]:
        return [outputs[index].detach().nan_to_num(0, 0, 0) for index in self._directions]

    def _gradients(self, outputs: Sequence[Any], leaves: Sequence[Any], keep: Callable[[Any], Any]) -> list[Any]:
        """What ``keep`` makes of each leaf's gradient. Autograd is left a single zero in its place, to free it."""
        kept: dict[int, Any] = {}

        def arrived(number: int, gradient: Any) -> Any:
            if gradient is None:
                return None
            kept[number] = keep(gradient.to_dense())
            return gradient.new_zeros(()).expand_as(gradient) if _is_plain(gradient) else None

        reached = [index for index in self._directions if _trained(outputs[index])]
        if reached and leaves:
            roots = [outputs[index] for index in reached]
            along = [self._directions[index].to(outputs[index].dtype) for index in reached]
            with torch.autocast(roots[0].device.type, enabled=False), self._undone(), contextlib.ExitStack() as hooks:
                for number, leaf in enumerate(leaves):
                    hooks.enter_context(leaf.register_hook(functools.partial(arrived, number)))
                torch.autograd.grad(roots, leaves, along, allow_unused=True)
        return [kept[n] if n in kept else keep(torch.zeros_like(leaf)) for n, leaf in enumerate(leaves)]

    def _run(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Sequence[Any]:
        copies = []
        for position, x in enumerate(inputs):
            copy = x.clone() if isinstance(x, torch.Tensor) and position not in self._shared else x
            copies.append(x if copy is x or copy.stride() != x.stride() else copy)
        with self._undone():
            before = self._random_state()
            outputs: Sequence[Any] = function(*copies)
            self._drew_random_numbers |= not all(map(torch.equal, before, self._random_state()))
        return outputs

    def _random_state(self) -> list[Any]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._devices)]

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        buffers = [(buffer, buffer.clone()) for buffer in self._graph.buffers()]
        # Our own hooks hide these runs from a checkpoint around the graph, which counts the tensors that are saved.
        hidden = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
        try:
            with torch.random.fork_rng(list(self._devices)), torch.enable_grad(), hidden:
                yield
        finally:
            for buffer, earlier in buffers:
                buffer.data.copy_(earlier)
