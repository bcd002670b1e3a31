"""A user's own model, from ``workload: module:factory``."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import itertools
import os
import sys
from typing import Any, Callable, Iterable, Mapping, Sequence

import torch
from torch import nn

from ...core.errors import unknown
from .workload import Workload, parameters_of

_PROTOCOL = "It must return (model, batches, loss), where loss(model, batch) gives a scalar tensor. "
_PROTOCOL += "An optimizer may come fourth."


class WorkloadError(Exception):
    """The factory does not keep the protocol."""


def load_factory(spec: str, folders: Sequence[str]) -> Callable[[], Any]:
    module_name, function = spec.split(":")
    sys.path[:0] = map(os.path.abspath, folders)
    shadow = next((path for f in folders if os.path.isfile(path := os.path.join(f, "repro.py"))), None)
    if module_name == "repro" and shadow:  # the user's repro.py, not this package
        found = importlib.util.spec_from_file_location("users_repro", shadow)
        assert found
        assert found.loader
        module = sys.modules[found.name] = importlib.util.module_from_spec(found)
        found.loader.exec_module(module)
    else:
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise WorkloadError(
                f"there is no module {module_name!r}. Put it beside the matrix file, in the current folder or on "
                "PYTHONPATH, and name it without '.py'."
            ) from None
    factory: Any = module
    for name in function.split("."):
        if not hasattr(factory, name):
            public = [key for key, value in vars(factory).items() if callable(value) and not key.startswith("_")]
            raise WorkloadError(unknown(f"function of {module_name}", name, public))
        factory = getattr(factory, name)
    return factory


def _turn_dropout_off(model: Any) -> None:
    """Not ``eval()``: that also turns off checkpointing in transformers, and changes BatchNorm."""
    for module in model.modules():
        if "dropout" in type(module).__name__.lower() and hasattr(module, "p"):
            module.p = 0.0
        for holder in (module, getattr(module, "config", None)):
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                rate = any(word in name for word in ("dropout", "pdrop", "layerdrop", "drop_prob", "drop_path"))
                if rate and isinstance(value, float):
                    setattr(holder, name, 0.0)


def _tensors_in(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


class _OwnOptimizer:
    """The factory builds it before the model is moved or sharded, and before anything records its steps."""

    def __init__(self, optimizer: Any, model: Any) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise WorkloadError(f"the fourth thing, a {type(optimizer).__name__}, is no torch optimizer. {_PROTOCOL}")
        self._optimizer, self._model = optimizer, model
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        if not names.keys() >= set(map(id, parameters_of(optimizer))):
            raise WorkloadError("the optimizer holds a tensor that is no parameter of the model. Put it in the model.")
        self._names = []
        for group in optimizer.param_groups:
            self._names.append([names[id(parameter)] for parameter in group["params"]])

    def for_the_model_as_it_is_now(self) -> Any:
        optimizer, parameters, groups = self._optimizer, dict(self._model.named_parameters()), []
        for group, names in zip(optimizer.param_groups, self._names):
            groups.append({**group, "params": [parameters[name] for name in names]})
        state = optimizer.state_dict()
        vars(optimizer).pop("step", None)  # a scheduler's wrapper, which would go round the recorder
        torch.optim.Optimizer.__init__(optimizer, groups, optimizer.defaults)
        optimizer.load_state_dict(state)
        return optimizer


class OwnWorkload(Workload):
    def __init__(self, factory: Callable[[], Any], count: int) -> None:
        made = factory()
        if not isinstance(made, (tuple, list)) or len(made) not in (3, 4):
            raise WorkloadError(f"the factory returned a {type(made).__name__}. {_PROTOCOL}")
        model, batches, loss, optimizer = (*made, None)[:4]
        if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
            raise WorkloadError(
                f"the model, a {type(model).__name__}, is not a torch module with trainable parameters."
            )
        if not isinstance(batches, Iterable) or isinstance(batches, dict) or not callable(loss):
            raise WorkloadError(
                f"the batches are not a list or another iterable, or the loss is no function. {_PROTOCOL}"
            )
        super().__init__(model.train(), list(itertools.islice(batches, count)))
        if not self.batches:
            raise WorkloadError("the factory gave no batches. Give at least two different ones.")
        self._loss = functools.partial(loss)  # not a submodule, if it happens to be a module
        self._outputs: list[Any] = []
        if not isinstance(model, torch.jit.ScriptModule):  # it takes no hooks
            model.register_forward_hook(self._keep_outputs)
        _turn_dropout_off(model)
        self._optimizer = None if optimizer is None else _OwnOptimizer(optimizer, model)

    def _keep_outputs(self, model: Any, inputs: Any, outputs: Any) -> None:
        self._outputs.append(outputs)

    def forward(self, index: Any, phase: int = 0, only: int | None = None) -> tuple[Any, ...]:
        """With the model's own outputs, which DDP would see in the user's script. It minds those that no loss uses."""
        returned = list(super().forward(index, phase, only))
        returned += _tensors_in(self._outputs)
        self._outputs.clear()
        return tuple(tensor for tensor in returned if tensor.requires_grad)

    def losses(self, batch: Any, phase: int) -> tuple[Any, ...]:
        self._outputs.clear()
        loss = self._loss(self.model, batch)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            seen = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise WorkloadError(f"the loss function returned {seen}, not a scalar tensor.")
        if not loss.requires_grad:
            raise WorkloadError("the loss does not depend on a trainable parameter. Look for .detach() or no_grad().")
        return (loss.reshape(()).float(),)

    def optimizers(self) -> list[Any]:
        if self._optimizer:
            return [self._optimizer.for_the_model_as_it_is_now()]
        # Adam's step is safe at any scale of gradient, and nothing is known about this model's.
        return [torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=1e-4)]
