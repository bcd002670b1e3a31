"""Makes every process compute the same numbers from the same inputs, and sees whether a model drew random ones."""

from __future__ import annotations

import os
import random
import sys

import torch

from ...launch.inside import rehearsal

# Their backward is not repeatable, and where torch is only asked to warn, it keeps them.
_FUSED_ATTENTION = ("enable_flash_sdp", "enable_mem_efficient_sdp", "enable_cudnn_sdp")


def make_repeatable(device: str) -> None:
    # The cache keeps one half-precision copy of a weight, whose gradient then adds up in half precision.
    torch.set_autocast_cache_enabled(False)
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # or accelerate picks its own number
    if device == "cpu" and not rehearsal.wanted():
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # An operation with no repeatable kernel still runs, and two replays then show whether it matters.
    torch.use_deterministic_algorithms(True, warn_only=True)
    for name in _FUSED_ATTENTION:
        if hasattr(torch.backends.cuda, name):
            getattr(torch.backends.cuda, name)(False)


def seed(number: int, device: str) -> None:
    random.seed(number)
    torch.default_generator.manual_seed(number)
    if device != "cpu":
        torch.cuda.manual_seed(number)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(number)


def random_state(device: str) -> list[object]:
    """Equal before and after a computation only if it drew from none of the generators that ``seed`` sets."""
    states: list[object] = [random.getstate(), torch.get_rng_state().tolist()]
    if device != "cpu":
        states.append(torch.cuda.get_rng_state(device).tolist())
    if "numpy.random" in sys.modules:
        _, keys, *position = sys.modules["numpy.random"].get_state()
        states.append([keys.tolist(), position])
    return states
