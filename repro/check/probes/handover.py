"""Watches what the script's own code does to gradients on their way to the optimizer, and keeps samples of them."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, Callable, Iterator

import torch
import torch.distributed as dist

from ...core.events.reference import HandedOver, Hook, Summed
from ...record import strategies
from ...record.recorder import Patches, Recorder, scaler_class
from . import places, variables
from .journal import RankJournal
from .samples import Samples, Trained, has_own_rule_for_shards, held_by, hook_first, hooks_of_the_script, local

_FIRST_STEPS = 20
# What a rank may save before anything has shown that a reference is needed. A tensor costs time, however small it is.
_BYTES_IN_CASE = 64 << 20
_BYTES_A_TENSOR = 16 << 10
# After that, it tries at this many steps to catch one with an edit, within these bytes a step.
_TRIES = 4
_BYTES_ON_DEMAND = 4 << 30
_MOST_SUMS = 8
_LARGEST_SUM = 1024  # a norm, or one for each parameter
_ROUNDING = 1e-2  # of one multiplication in 16 bits


def _fingerprints(parameters: list[Any]) -> dict[int, tuple[int, float]]:
    """Of the gradients. The version shows a write that changes nothing, and the norm one that goes through .data."""
    gradients = {}
    for parameter in parameters:
        gradient = parameter.grad if parameter.is_leaf else None
        if gradient is not None:
            gradients[id(parameter)] = gradient._values() if gradient.is_sparse else local(gradient)
    if not gradients:
        return {}
    tensors = list(gradients.values())
    with torch.no_grad():
        norms = torch._foreach_norm(tensors) if hasattr(torch, "_foreach_norm") else [t.norm() for t in tensors]
        if len({norm.device for norm in norms}) > 1:
            norms = [norm.cpu() for norm in norms]
        values = torch.stack(norms).nan_to_num().tolist()
    return dict(zip(gradients, zip([tensor._version for tensor in tensors], values)))


def _only_scales(before: Any, after: Any) -> bool:
    """By one number that is not that of the ranks, and perhaps by a mask."""
    ratios = (after.float() / before.float())[after != 0]
    if not ratios.numel():
        return True
    world, factor = dist.get_world_size(), float(ratios[0])
    by_world = any(abs(factor * power - 1) < _ROUNDING for power in (world, 1 / world))
    return not by_world and bool(((ratios - factor).abs() <= _ROUNDING * abs(factor)).all())


def _is_spelt_out(limit: Any) -> bool:
    """Whether the limit stands as a number in the code, or is a framework's setting, and so is one process's too."""
    frames = [frame for frame in places.frames() if not places.ours(frame.f_code.co_filename)]
    if places.choose_among(frames[:1]) is None or limit == float("inf"):
        return True
    # Python has only one 2, so a small integer may have been computed although the code holds it too.
    can_tell = isinstance(limit, float) or limit == 1
    return can_tell and any(limit is constant for frame in frames for constant in frame.f_code.co_consts)


class Handover:
    """It must be installed before ``Backwards``, which has named the parameters by the time that this is called."""

    def __init__(self, journal: RankJournal, recorder: Recorder) -> None:
        self._journal, self._recorder = journal, recorder
        self._trained, self._samples = Trained(), Samples(journal.folder)
        self._in_backward = False
        self._fingerprints: dict[int, tuple[int, float]] | None = None
        self._edited: set[int] = set()
        self._moved: set[int] = set()  # those whose edit had an effect
        self._clip: str | None = None
        self._doubtful_clip: str | None = None
        self._edited_after_clip: set[int] = set()
        self._hook: Hook | None = None
        self._sums: list[Summed] = []
        self._alert = False  # something has changed a gradient
        self._backwards = self._spent = self._tries = 0
        self._keeping = self._in_order = True
        self._caught = False

    def install(self, patches: Patches) -> None:
        if os.environ.get(variables.UNCOMPILED):
            return
        self._trained.install(patches)
        patches.around(torch.autograd, "backward", self._backward)
        patches.around(dist, "all_reduce", self._all_reduce)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            for home in (torch.nn.utils, torch.nn.utils.clip_grad):
                patches.around(home, name, self._clip_by_torch)
        if hasattr(torch.nn.utils, "clip_grads_with_norm_"):  # from torch 2.6
            patches.around(torch.nn.utils, "clip_grads_with_norm_", self._clip_by_a_given_norm)
        if scaler_class():
            patches.around(scaler_class(), "_unscale_grads_", self._unscale)

    @property
    def _step(self) -> int:
        return int(self._journal.trace.steps) + 1

    def step_begins(self, optimizer: Any) -> None:
        with self._journal.watching("what reaches the optimizer"):
            self._look_for_edits()
            stepping = set(map(id, held_by(optimizer)))
            edited = not stepping.isdisjoint(self._edited)
            clip = self._doubtful_clip or (None if stepping.isdisjoint(self._edited_after_clip) else self._clip)
            changed = bool(edited or clip or self._hook)
            moved = bool(self._hook or clip) or not stepping.isdisjoint(self._moved)
            kept = self._finish_sample(moved or has_own_rule_for_shards(optimizer))
            self._journal.write(HandedOver(edited, clip, self._hook, tuple(self._sums), kept))
            self._alert |= changed
            self._backwards, self._keeping = 0, self._in_order or (self._alert and not self._caught)

    def _finish_sample(self, changed: bool) -> bool:
        rank, parameters = dist.get_rank(), self._trained.parameters()
        self._in_order &= self._step <= _FIRST_STEPS and bool(parameters)
        if not self._keeping or not (self._in_order or (changed and self._backwards)):
            if self._keeping:
                self._samples.discard(self._step, rank)
            return False
        names = [self._recorder.name_of(each) if self._recorder.knows(each) else "" for each in parameters]
        self._samples.save_step(self._step, rank, parameters, names)
        self._caught |= changed and not self._in_order
        return True

    # The backward

    def _backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward or not self._journal.active:
            return original(*args, **kwargs)
        raw: dict[int, Any] = {}
        with contextlib.ExitStack() as hooks:
            with self._journal.watching("what reaches the optimizer"):
                self._prepare(raw, hooks)
            self._in_backward = True
            try:
                result = original(*args, **kwargs)
            finally:
                self._in_backward = False
        with self._journal.watching("what reaches the optimizer"):
            self._save(raw, self._trained.take_scale())
            self._edited, self._moved, self._edited_after_clip, self._sums = set(), set(), set(), []
            self._clip = self._doubtful_clip = None
            self._remember_gradients()
        return result

    def _prepare(self, raw: dict[int, Any], hooks: contextlib.ExitStack) -> None:
        parameters = self._trained.parameters()
        if not self._backwards:
            self._hook = None
            self._alert |= self._step == 1 and any(map(has_own_rule_for_shards, self._trained.optimizers()))
        self._backwards += 1
        if self._keeping:
            self._keeping = self._can_afford(parameters)
        if not (self._keeping or self._alert or self._step <= _FIRST_STEPS):
            return
        for position, parameter in enumerate(parameters):
            used = strategies.of(parameter).in_forward(parameter) if parameter.requires_grad else None
            if used is None or not used.requires_grad:
                continue
            if self._keeping:
                hooks.callback(hook_first(used, functools.partial(self._arrived, raw, position)))
            for code in hooks_of_the_script(used)[:1]:
                location = code and places.choose([(code.co_filename, code.co_firstlineno)])
                before: list[Any] = []
                hooks.callback(hook_first(used, functools.partial(self._before_hooks, before)))
                hooks.callback(used.register_hook(functools.partial(self._after_hooks, before, location)).remove)

    def _can_afford(self, parameters: list[Any]) -> bool:
        size = sum(parameter.numel() * parameter.element_size() + _BYTES_A_TENSOR for parameter in parameters)
        if self._in_order:
            self._spent += size * (2 if self._backwards == 1 else 1)  # with the weights
            self._in_order = self._spent <= _BYTES_IN_CASE and self._step <= _FIRST_STEPS
        if self._in_order:
            return True
        self._tries += self._alert and self._backwards == 1
        return self._alert and self._tries <= _TRIES and size * (self._backwards + 1) <= _BYTES_ON_DEMAND

    def _arrived(self, raw: dict[int, Any], position: int, gradient: Any) -> None:
        if gradient is not None:
            with self._journal.watching("what reaches the optimizer"):
                copy = local(gradient).detach().to("cpu", copy=True)
                raw[position] = raw[position] + copy if position in raw else copy

    def _before_hooks(self, before: list[Any], gradient: Any) -> None:
        if gradient is not None:
            before.append(gradient.detach().clone())

    def _after_hooks(self, before: list[Any], location: str | None, gradient: Any) -> None:
        with self._journal.watching("a hook on a gradient"):
            if before and gradient is not None:
                old, new = local(before.pop()).to_dense(), local(gradient).detach().to_dense()
                if not torch.equal(old, new) and old.isfinite().all() and (not self._hook or self._hook.only_scales):
                    self._hook = Hook(location, _only_scales(old, new))

    def _save(self, raw: dict[int, Any], scale: float) -> None:
        if self._keeping:
            unscaled = {position: gradient / scale for position, gradient in raw.items()} if scale != 1 else raw
            self._samples.save_gradients(self._step, self._backwards, dist.get_rank(), unscaled)
            if not dist.get_rank():
                self._samples.save_random_state(self._step, self._backwards)

    # Between the backward and the step

    def _remember_gradients(self) -> None:
        # Later, and without a clip that would hide it, an edit still shows in the step's own record.
        wanted = self._alert or self._clip or self._step <= _FIRST_STEPS
        self._fingerprints = _fingerprints(self._trained.parameters()) if wanted else None

    def _look_for_edits(self) -> None:
        if self._fingerprints is not None:
            now = _fingerprints(self._trained.parameters())
            edited = {key for key, _ in now.items() ^ self._fingerprints.items()}
            self._edited |= edited
            for key in edited:
                if key not in now or now[key][1:] != self._fingerprints.get(key, ())[1:]:
                    self._moved.add(key)
            self._edited_after_clip |= edited if self._clip else set()

    @contextlib.contextmanager
    def _done_by_torch(self) -> Iterator[None]:
        with self._journal.watching("what reaches the optimizer"):
            self._look_for_edits()
        yield
        with self._journal.watching("what reaches the optimizer"):
            self._remember_gradients()

    def _unscale(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._done_by_torch() if self._journal.active else contextlib.nullcontext():
            return original(*args, **kwargs)

    def _clip_by_torch(self, original: Callable[..., Any], /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._journal.active:
            return original(parameters, *args, **kwargs)
        clipped = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        with self._done_by_torch():
            result = original(clipped, *args, **kwargs)
            self._clip = places.here() or "a library"
        limit = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value"))
        with self._journal.watching("gradient clipping"):
            strangers = any(each.grad is not None and not self._recorder.knows(each) for each in clipped)
            if strangers or not _is_spelt_out(limit):
                self._doubtful_clip = self._clip
        return result

    def _clip_by_a_given_norm(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """It counts as an edit. A norm of the script's own may also depend on the ranks."""
        if self._journal.active:
            self._doubtful_clip = places.choose_among([places.caller()]) or self._doubtful_clip
        return original(*args, **kwargs)

    def _all_reduce(self, original: Callable[..., Any], /, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        summing = (args[0] if args else kwargs.get("op", dist.ReduceOp.SUM)) == dist.ReduceOp.SUM
        if self._journal.active and self._backwards and summing and len(self._sums) < _MOST_SUMS:
            with self._journal.watching("collectives"):
                plain = local(tensor).detach()
                if plain.is_floating_point() and plain.numel() <= _LARGEST_SUM and not plain.is_sparse:
                    self._sums.append(Summed(places.here(), tuple(plain.flatten().tolist())))
        return original(tensor, *args, **kwargs)
