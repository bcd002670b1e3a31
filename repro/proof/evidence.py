"""Checks, from the ranks' traces, that a cell's settings took effect. A match without them proves nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ..cell import Buckets, Cell, Checkpointing, Precision
from ..trace import Trace

_HALF = {Precision.BF16: "bfloat16", Precision.FP16: "float16"}


def gather(trace: Trace) -> dict[str, Any]:
    """What one rank observed. ``collectives`` has a list for each optimizer step, and a count for each backward."""
    backwards = trace.of_kind("backward")
    recomputed = any(event.values["recomputed"] for event in backwards)
    reentered = any(event.values["reentered"] for event in backwards)
    kind = Checkpointing.REENTRANT if reentered else Checkpointing.NON_REENTRANT
    return {
        **trace.of_kind("settings")[0].values,
        "checkpointing": (kind if recomputed else Checkpointing.NONE).value,
        "loss_scale": trace.steps[0].loss_scale if trace.steps else 1.0,
        "collectives": [
            [event.values["collectives"] for event in backwards if event.step == step]
            for step in range(len(trace.steps))
        ],
    }


def _settings_missed(cell: Cell, seen: dict[str, Any]) -> Iterator[str]:
    if not seen["world_size"]:
        yield "the model never ran through DDP"
    for axis in ("world_size", "static_graph", "find_unused_parameters", "checkpointing"):
        if seen[axis] != cell.settings()[axis]:
            yield f"{axis} was {seen[axis]}, not {cell.settings()[axis]}"
    half = set(seen["dtypes"]) & set(_HALF.values())
    # A user's model may hold half-precision weights of its own.
    ran = _HALF[cell.precision] in half if cell.precision in _HALF else not half or cell.has_own_workload
    if not ran:
        yield f"the layers ran in {' and '.join(seen['dtypes'])}, not in {cell.precision}"
    if (seen["loss_scale"] != 1) != (cell.precision is Precision.FP16):
        yield f"the loss scale was {seen['loss_scale']:g} under {cell.precision}"
    many = seen["buckets"] > 1
    if many != (cell.buckets is Buckets.MANY) and not (many and cell.has_own_workload):
        yield f"DDP used {seen['buckets']} bucket(s), not {cell.buckets}"


def _sync_missed(cell: Cell, ranks: Sequence[Trace]) -> Iterator[str]:
    """Looks at the last step only, which is past every warm-up."""
    last = [[e.values for e in trace.of_kind("backward") if e.step == len(trace.steps) - 1] for trace in ranks]
    per_batch, extra = divmod(len(last[0]), cell.accumulate_grad_batches)
    if extra or not per_batch:
        yield f"the last step took {len(last[0])} backwards, for {cell.accumulate_grad_batches} micro-batches"
        return
    for number, backwards in enumerate(zip(*last)):
        count = backwards[0]["collectives"]
        alike = len({backward["fingerprint"] for backward in backwards}) == 1
        wanted = not cell.skips_sync or number >= len(last[0]) - per_batch
        if not wanted and (count or (alike and len(ranks) > 1)):
            yield f"backward {number + 1} of the last step was synced, or the ranks' batches are equal"
        if wanted and not count and (count == 0 or not alike):
            yield f"backward {number + 1} of the last step was not synced"


def missing(cell: Cell, ranks: Sequence[Trace]) -> str:
    """The first setting that did not take effect, or the empty string."""
    problems = [problem for trace in ranks for problem in _settings_missed(cell, gather(trace))]
    return next(iter(problems or _sync_missed(cell, ranks)), "")
