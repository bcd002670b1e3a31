"""Tells a user's model that cannot be compared from one that DDP trains wrongly."""

from __future__ import annotations

from collections.abc import Sequence

from .. import parity
from ..cell import Precision
from ..outcome import Comparison
from ..text import some
from ..trace import Trace


def not_repeatable(ranks: Sequence[Trace], replay: Trace, again: Trace) -> str:
    """Why one device does not even agree with itself, or the empty string."""
    if len({tuple(trace.of_kind("data")[0].values["digests"]) for trace in (*ranks, replay, again)}) > 1:
        return (
            "the factory gives different batches in different processes. Make it ignore the rank, and seed any "
            "generator of its own"
        )
    compared = [step for step, recorded in zip(replay.steps, ranks[0].steps) if not recorded.skipped]
    if any(gradient and not gradient.finite for step in compared for gradient in step.gradients.values()):
        return "the model's gradients are not finite on one device either. Check its loss, or use 32-true"
    finite = [step for step in zip(again.steps, replay.steps) if step[1] in compared]
    first, second = (Trace(steps) for steps in zip(*finite)) if finite else (Trace(), Trace())
    # Well inside the bound, so that noise which is just below it here is not just above it against the ranks.
    difference = parity.first_difference(parity.compare_gradients([first], second, bound=parity.REPLAY_BOUND / 4))
    if not difference:
        return ""
    state = again.of_kind("state")[0].values
    if state["drew_random_numbers"]:
        cause = "it draws random numbers other than through dropout layers. Turn that off in the factory"
    elif state["changed_buffers"]:
        cause = f"its forward changes buffers ({some(state['changed_buffers'])}). Put those layers in eval mode"
    else:
        cause = "it keeps state between batches, draws random numbers, or uses a nondeterministic or half-precision op"
    return f"the model is not repeatable on one device (two runs differ by {difference.error:.2g}): {cause}"


def no_large_batch(replay: Trace, large_batch: Trace, precision: Precision) -> str:
    """Why one large batch is not what this model's micro-batches add up to even on one device, or the empty string."""
    for event in large_batch.of_kind("impossible"):
        return f"the batches cannot be joined into one ({event.values['reason']})"
    bound = parity.LARGE_BATCH_BOUND[precision] - parity.REPLAY_BOUND
    if parity.first_difference(parity.compare_gradients([replay], large_batch, Comparison.LARGE_BATCH, bound)):
        return "on one device it differs too, as with BatchNorm, a summed loss, a mean over tokens, or much rounding"
    return ""
