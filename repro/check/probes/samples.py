"""Whole gradients and weights of a few steps, which the ranks save and a process that runs alone is given.

A parameter is known by its position among those of all optimizers, since its name may depend on how it is wrapped.
"""

from __future__ import annotations

import weakref
from pathlib import Path
from typing import Any, Callable, Iterable

import torch

from ...record.recorder import Patches, scaler_class
from ...record.strategies import dtensor
from . import places
from .sketch import is_freed


def local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def held_by(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_own_rule_for_shards(optimizer: Any) -> bool:
    """Whether it holds shards and is none of torch's, which treat a DTensor as the whole that it stands for."""
    if type(optimizer).__module__.startswith("torch.optim."):
        return False
    return any(hasattr(parameter, "to_local") for parameter in held_by(optimizer))


def hooks_of_the_script(tensor: Any) -> list[Any]:
    """The code of each, or ``None`` for one that is no function."""
    codes = []
    for hook in (tensor._backward_hooks or {}).values():
        code = getattr(getattr(hook, "func", hook), "__code__", None)
        if code is None or not places.ours(code.co_filename):
            codes.append(code)
    return codes


def hook_first(tensor: Any, hook: Callable[[Any], Any]) -> Callable[[], None]:
    """Register a hook that runs before those that the tensor has. Returns how to remove it."""
    earlier = list(tensor._backward_hooks or ())
    handle = tensor.register_hook(hook)
    for key in earlier:  # autograd ignores move_to_end
        tensor._backward_hooks[key] = tensor._backward_hooks.pop(key)
    remove: Callable[[], None] = handle.remove
    return remove


class Trained:
    """The parameters of all optimizers, and the factor of a gradient scaler on the coming backward."""

    def __init__(self) -> None:
        self._optimizers: list[weakref.ref[Any]] = []
        self._scale = 1.0

    def install(self, patches: Patches) -> None:
        patches.around(torch.optim.Optimizer, "__init__", self._build)
        if scaler_class():
            patches.around(scaler_class(), "scale", self._scaled)

    def optimizers(self) -> list[Any]:
        self._optimizers = [reference for reference in self._optimizers if reference() is not None]
        return list(filter(None, (reference() for reference in self._optimizers)))

    def parameters(self) -> list[Any]:
        found = {}
        for optimizer in self.optimizers():
            found.update({id(parameter): parameter for parameter in held_by(optimizer)})
        return list(found.values())

    def take_scale(self) -> float:
        scale, self._scale = self._scale, 1.0
        return scale

    def _build(self, original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.append(weakref.ref(optimizer))

    def _scaled(self, original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        self._scale = float(scaler.get_scale())
        return result


class Samples:
    """The files. Steps and the backwards within one count from 1."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save_gradients(self, step: int, backward: int, rank: int, gradients: dict[int, Any]) -> None:
        torch.save(gradients, self._folder / f"{step}.{backward}.{rank}.gradients")

    def save_step(self, step: int, rank: int, parameters: list[Any], names: list[str]) -> None:
        """A rank saves the weights that it alone holds."""
        weights = {}
        for position, parameter in enumerate(parameters):
            if hasattr(parameter, "to_local"):
                part, start, _ = dtensor.flat_part(parameter)
                weights[position] = part.flatten().to("cpu", copy=True), start
            elif not rank and not is_freed(parameter):
                weights[position] = parameter.detach().flatten().to("cpu", copy=True), 0
        torch.save({"weights": weights, "names": names}, self._folder / f"{step}.{rank}.step")

    def save_random_state(self, step: int, backward: int) -> None:
        torch.save(torch.get_rng_state(), self._folder / f"{step}.{backward}.generator")

    def discard(self, step: int, rank: int) -> None:
        for path in self._folder.glob(f"{step}.*.{rank}.gradients"):
            path.unlink()

    def steps(self) -> list[int]:
        """Those that every rank has saved."""
        numbers = [int(path.name.partition(".")[0]) for path in self._folder.glob("*.step")]
        return sorted({number for number in numbers if numbers.count(number) == self.world})

    @property
    def world(self) -> int:
        return len({path.name.split(".")[1] for path in self._folder.glob("*.step")})

    def backwards(self, step: int) -> int:
        return len(list(self._folder.glob(f"{step}.*.generator")))

    def names(self, step: int) -> list[str]:
        return list(torch.load(self._folder / f"{step}.0.step")["names"])

    def mean_gradients(self, step: int, backward: int) -> dict[int, Any]:
        mean: dict[int, Any] = {}
        world = self.world
        for rank in range(world):
            for position, gradient in torch.load(self._folder / f"{step}.{backward}.{rank}.gradients").items():
                share = gradient.to(torch.promote_types(gradient.dtype, torch.float32)) / world
                mean[position] = mean[position] + share if position in mean else share
        return mean

    def restore_random_state(self, step: int, backward: int) -> None:
        torch.set_rng_state(torch.load(self._folder / f"{step}.{backward}.generator"))

    def restore_weights(self, step: int, parameters: Iterable[Any]) -> None:
        wholes = [local(parameter).data for parameter in parameters]
        flats = [torch.zeros(whole.numel(), dtype=whole.dtype, device="cpu") for whole in wholes]
        for rank in range(self.world):
            for position, (part, start) in torch.load(self._folder / f"{step}.{rank}.step")["weights"].items():
                place = flats[position][start : start + len(part)]
                place.copy_(torch.where(part == 0, place, part))  # a shard by columns comes padded with zeros
        for whole, flat in zip(wholes, flats):
            whole.copy_(flat.view(whole.shape))
