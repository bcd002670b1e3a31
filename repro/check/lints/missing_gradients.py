"""Trainable parameters that never get a gradient, or a step. One process would share the fault."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...catalogue.entries.checkpointing import checkpoint_drops_gradients, checkpoint_ready_twice
from ...catalogue.entries.training_loop import optimizer_holds_stale_parameters, parameter_cut_off
from ...core.events.backward import CutOff
from ...core.events.model import Wrapped
from ...core.text import some
from ..evidence import Evidence, derived
from ..finding import Finding, Limit
from ..rule import Found, RuleGroup, rule
from ..wholes import copies_of


@dataclass(frozen=True)
class _Starved:
    """The parameters without a gradient, and of their layers those ``in_checkpoint`` and those ``detached``."""

    names: tuple[str, ...]
    in_checkpoint: tuple[CutOff, ...]
    detached: tuple[CutOff, ...]


def _never_reached(evidence: Evidence) -> tuple[str, ...]:
    trainable: dict[str, None] = {}
    reached: set[str] = set()
    for window in evidence.windows:
        trainable |= dict.fromkeys(window.began.trainable)
        # A gradient that is exactly zero may be honest, as that of LoRA's first matrix is at first.
        for backward in window.backwards:
            reached.update(backward.own)
        for name in set(window.stepped) - reached:
            gradient = window.step.gradients[name]
            if gradient and gradient.norm:
                reached.add(name)
    return tuple(itertools.filterfalse(reached.__contains__, trainable))


def _moved(evidence: Evidence) -> set[str]:
    before, after = evidence.steps[0][0].step.before, evidence.steps[-1][0].step.after
    return {name for name in before.keys() & after.keys() if before[name].digest != after[name].digest}


@derived
def _starved(evidence: Evidence) -> _Starved:
    names, moved = _never_reached(evidence), _moved(evidence)
    in_checkpoint, detached = [], []
    for cut in evidence.of(CutOff):
        if not set(cut.parameters).issubset(names):
            continue
        if cut.checkpoint:
            in_checkpoint.append(cut)
        elif moved.isdisjoint(cut.parameters):  # weights that move without a gradient are a teacher's average
            detached.append(cut)
    return _Starved(names, tuple(in_checkpoint), tuple(detached))


def _parameters(cuts: Sequence[CutOff]) -> tuple[str, ...]:
    names: dict[str, None] = {}
    for cut in cuts:
        names |= dict.fromkeys(cut.parameters)
    return tuple(names)


def _summary(evidence: Evidence) -> str:
    return f"trainable parameters shape the loss, but get no gradient in {len(evidence.steps)} steps"


@rule(RuleGroup.MISSING_GRADIENTS)
def checkpoint_without_gradient(evidence: Evidence) -> Iterator[Found]:
    cuts = _starved(evidence).in_checkpoint
    if cuts:
        yield Finding(
            checkpoint_drops_gradients.BUG,
            _summary(evidence),
            "runs them in a reentrant checkpoint, none of whose inputs requires a gradient",
            cuts[0].location,
            step=1,
            parameters=_parameters(cuts),
            fix=checkpoint_ready_twice.BUG,
        )


@rule(RuleGroup.MISSING_GRADIENTS)
def cut_from_the_graph(evidence: Evidence) -> Iterator[Found]:
    cuts = _starved(evidence).detached
    if cuts:
        detail = "computes a value that is cut from the autograd graph on its way to the loss"
        yield Finding(parameter_cut_off.BUG, _summary(evidence), detail, cuts[-1].location, 1, _parameters(cuts))


@rule(RuleGroup.MISSING_GRADIENTS)
def parameters_without_an_optimizer(evidence: Evidence) -> Iterator[Found]:
    """Alone they may be left out on purpose. Not so if an optimizer holds tensors outside the model in vain."""
    in_model = {name for wrap in evidence.of(Wrapped) for name in wrap.parameters}
    in_model.update(copies_of(evidence.traces[0]))
    reached: set[str] = set()
    held: dict[str, str | None] = {}  # with the line that built the optimizer
    stepped: set[str] = set()
    for window in evidence.windows:
        held |= dict.fromkeys(window.began.trainable, window.began.built)
        stepped.update(window.stepped)
        for backward in window.backwards:
            reached.update(backward.own)
    left_out = sorted((reached & in_model) - held.keys() - evidence.private - _moved(evidence))
    stale = [name for name in held if name not in in_model and name not in stepped]
    if left_out and stale:
        summary = f"parameters get gradients, but no optimizer moves them in {len(evidence.steps)} steps"
        detail = f"gives the optimizer {len(stale)} tensors that are not the model's, and have no gradient at any step"
        yield Finding(optimizer_holds_stale_parameters.BUG, summary, detail, held[stale[0]], 1, tuple(left_out))
    elif left_out:
        yield Limit(f"{some(left_out)}: they get gradients, but no optimizer that has stepped holds them")


@rule(RuleGroup.MISSING_GRADIENTS, superseded_by=(optimizer_holds_stale_parameters.BUG,))
def idle_parameters(evidence: Evidence) -> Iterator[Found]:
    starved = _starved(evidence)
    explained = set(_parameters(starved.in_checkpoint + starved.detached))
    idle = [name for name in starved.names if name not in explained]
    if idle:
        yield Limit(f"{some(idle)}: trainable, but not seen to take part in the loss, and without a gradient")
