"""Records every optimizer step of this process, whichever framework takes it."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Iterable, Mapping, TypeVar

import torch

from ..core.trace import Step, Stored, TraceWriter
from ..fixes.shared import patching
from .interception import intercept

_Kind = TypeVar("_Kind", bound="Recorder")


class Patches(patching.Patches):
    """The recorder's patches differ from a fix's in that ``torch.compile`` must not see them."""

    def around(self, owner: Any, name: str, patch: Callable[..., Any]) -> None:
        self.replace(owner, name, intercept(getattr(owner, name), patch))


def scaler_class() -> Any:
    """``torch.amp.GradScaler`` is the base class from 2.3; before 1.6 there is no scaler."""
    homes = (getattr(torch, "amp", None), getattr(torch.cuda, "amp", None))
    return next((home.GradScaler for home in homes if home and hasattr(home, "GradScaler")), None)


class Recorder:
    """Writes a ``Step`` for each step of every optimizer that is built while it is installed.

    It wraps ``step`` and uses no optimizer hook. Hooks need torch 2.0; a pre-hook runs before Lightning's
    backward, which is in the closure; and by the post-hook Nesterov SGD has overwritten ``.grad``.
    """

    def __init__(self, trace: TraceWriter) -> None:
        self.trace = trace
        self.patches = Patches()
        self.parameters: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._wrapped: set[type] = set()
        self._optimizers: list[Any] = []
        self._stepping = False
        self._loss_scale = 1.0

    def watch(self, module: Any, prefix: str = "") -> None:
        """Name the module's parameters. The first name that a parameter gets stays."""
        for name, parameter in module.named_parameters():
            self.name(parameter, prefix + name)

    def name(self, parameter: Any, name: str) -> str:
        """Give the parameter this name, unless it has one. Returns the one that it has."""
        if id(parameter) not in self._names:
            while name in self.parameters:
                name += "'"
            self._names[id(parameter)] = name
            self.parameters[name] = parameter
        return self._names[id(parameter)]

    def knows(self, parameter: Any) -> bool:
        return id(parameter) in self._names

    def name_of(self, parameter: Any) -> str:
        return self._names[id(parameter)]

    def install(self) -> None:
        self.patches.around(torch.optim.Optimizer, "__init__", self._build_optimizer)
        if scaler_class():
            self.patches.around(scaler_class(), "step", self._scaler_step)

    def __enter__(self: _Kind) -> _Kind:
        self.install()
        return self

    def __exit__(self, *error: object) -> None:
        self.patches.close()
        self.trace.close()

    def store(self, tensor: Any) -> Stored:
        """Override to keep less."""
        return self.trace.store(tensor)

    def store_all(self, tensors: Iterable[tuple[str, Any]]) -> Mapping[str, Any]:
        """By name, a ``Stored`` for each, and ``None`` for ``None``. Override to store them together."""
        return {name: None if tensor is None else self.store(tensor) for name, tensor in tensors}

    def gradient_of(self, optimizer: Any, parameter: Any) -> Any:
        """As the step will use it. A scaler leaves the unscaling to a fused optimizer, through this attribute."""
        scale, gradient = getattr(optimizer, "grad_scale", None), parameter.grad
        return gradient if gradient is None or scale is None else gradient / scale.to(gradient.device)

    def stepped(self, optimizer: Any, step: Step) -> None:
        """Called after each step is written. Override to act on it."""

    def _build_optimizer(self, original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if type(optimizer) not in self._wrapped:
            self._wrapped.add(type(optimizer))
            self.patches.around(type(optimizer), "step", self._step)

    def _weights(self) -> Mapping[str, Stored]:
        return self.store_all(self.parameters.items())

    def _begin(self, optimizer: Any) -> Step:
        if not any(optimizer is known for known in self._optimizers):
            self._optimizers.append(optimizer)
        index = next(i for i, known in enumerate(self._optimizers) if known is optimizer)
        overflow, held = getattr(optimizer, "found_inf", None), {}  # a fused optimizer also skips by itself
        for g, group in enumerate(optimizer.param_groups):
            for p, parameter in enumerate(group["params"]):
                held[self.name(parameter, f"optimizer{index}.group{g}.{p}")] = parameter
        return Step(
            # One at a time, so that there is never a copy of them all.
            self.store_all((name, self.gradient_of(optimizer, parameter)) for name, parameter in held.items()),
            before=self._weights(),
            optimizer=index,
            learning_rates=tuple(float(group.get("lr") or 0.0) for group in optimizer.param_groups),
            loss_scale=self._loss_scale,
            skipped=overflow is not None and bool(overflow),
        )

    def _finish(self, optimizer: Any, begun: Step) -> None:
        step = dataclasses.replace(begun, after=self._weights())
        self.trace.write(step)
        self.stepped(optimizer, step)

    def _step(self, original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._stepping:  # a subclass or a wrapper is calling the optimizer inside it
            return original(optimizer, *args, **kwargs)
        closure: Any = kwargs.get("closure", args[0] if args else None)
        begun: list[Step] = []

        def closure_then_record() -> Any:
            loss = closure()
            if not begun:  # L-BFGS evaluates it many times; the first is at the step's own weights
                begun.append(self._begin(optimizer))
            return loss

        if not callable(closure):
            begun.append(self._begin(optimizer))
        elif "closure" in kwargs:
            kwargs["closure"] = closure_then_record
        else:
            args = (closure_then_record, *args[1:])
        self._stepping = True
        try:
            result = original(optimizer, *args, **kwargs)
        finally:
            self._stepping = False
        if begun:
            self._finish(optimizer, begun[0])
        return result

    def _scaler_step(
        self, original: Callable[..., Any], scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        steps, self._loss_scale = self.trace.steps, float(scaler.get_scale())
        try:
            result = original(scaler, optimizer, *args, **kwargs)
            if self.trace.steps == steps:  # on overflow the scaler never calls the optimizer
                while hasattr(optimizer, "optimizer"):  # Lightning's and accelerate's wrappers
                    optimizer = optimizer.optimizer
                self._finish(optimizer, dataclasses.replace(self._begin(optimizer), skipped=True))
            return result
        finally:
            self._loss_scale = 1.0
