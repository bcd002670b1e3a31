"""Gives the resumed run the random state that the unbroken run had at its first forward, after noting its own.

Few jobs save that state. With other dropout masks no gradient could be compared, and all that only the gradients show
would pass unseen.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

import torch

from ....core.events.resume import LentRandomState, RandomState
from ....core.trace import raw_bytes, read_event
from ..tensors import generators
from .holding import lent_to


def read() -> RandomState:
    states = [generator.get_state() for generator in generators()]
    return RandomState(tuple(bytes(raw_bytes(state)) for state in states), int(torch.initial_seed()))


def borrow(folder: Path, rank: int, inputs: tuple[str, ...]) -> bool:
    """At the first forward of a launch, which has these inputs. Returns whether there was a state for it."""
    with contextlib.suppress(FileNotFoundError):
        lent = read_event(lent_to(folder, rank), LentRandomState)
        if lent.only_with is None or lent.only_with[: len(inputs)] == inputs:
            for generator, state in zip(generators(), lent.state.generators):
                generator.set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))
            return True
    return False
