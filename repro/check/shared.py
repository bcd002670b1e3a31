"""Faults that one process would share, so that no comparison shows them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..text import some
from .evidence import Evidence, Window
from .finding import Ledger


def _stepped(window: Window) -> tuple[str, ...]:
    return tuple(name for name, gradient in window.step.gradients.items() if gradient)


def _without_gradient(evidence: Evidence, ledger: Ledger) -> None:
    windows = [window for same in evidence.steps for window in same]
    fed = {name for window in windows for name, gradient in window.step.gradients.items() if gradient and gradient.norm}
    # A gradient that is exactly zero may be honest, as that of LoRA's first matrix is at first.
    reached = fed | {name for window in windows for backward in window.backwards for name in backward.own}
    first, last = evidence.steps[0][0].step, evidence.steps[-1][0].step
    moved = {
        name for name, held in first.before.items() if name in last.after and held.digest != last.after[name].digest
    }
    trainable = dict.fromkeys(name for window in windows for name in window.trainable)
    idle = [name for name in trainable if name not in reached]
    cuts = [cut for _, cut in evidence.events("cut_off") if set(cut["parameters"]) <= set(idle)]
    for checkpoint in (True, False):
        # Weights that move without a gradient are an average of others, as a teacher's are.
        found = [c for c in cuts if c["checkpoint"] is checkpoint and (checkpoint or not moved & set(c["parameters"]))]
        names = tuple(dict.fromkeys(name for cut in found for name in cut["parameters"]))
        summary = f"trainable parameters shape the loss, but get no gradient in {len(evidence.steps)} steps"
        if names and checkpoint:
            detail = "runs them in a reentrant checkpoint, none of whose inputs requires a gradient"
            where = found[0]["location"]
            ledger.mismatch("checkpoint-drops-gradients", summary, detail, where, 1, names, "checkpoint-ready-twice")
        elif names:
            detail = "computes a value that is cut from the autograd graph on its way to the loss"
            ledger.mismatch("parameter-cut-off", summary, detail, found[-1]["location"], 1, names)
        idle = [name for name in idle if name not in names]
    if idle:
        ledger.limits.append(f"{some(idle)}: trainable, but not seen to take part in the loss, and without a gradient")


def _clip_before_unscale(windows: Sequence[Window], ledger: Ledger) -> None:
    for window in windows:
        for clip in window.clips:
            allowed_for = clip.scale_read and clip.limit >= 0.01 * clip.scale
            if clip.scale > 1 and not allowed_for:
                summary = f"gradients are clipped to 1/{clip.scale:g} of the limit from optimizer step {window.number}"
                detail = "clips gradients that the gradient scaler has not unscaled yet"
                ledger.mismatch("clip-before-unscale", summary, detail, clip.location, window.number, _stepped(window))


def _stale_gradients(windows: Sequence[Window], ledger: Ledger) -> None:
    spent: dict[str, set[int]] = {}
    for window in windows:
        numbers = {name: {backward.number for backward in window.sources.get(name, ())} for name in _stepped(window)}
        latest = window.backwards[0].carried if window.backwards else {}
        before = next(
            (w for w in reversed(windows[: window.number - 1]) if w.step.optimizer == window.step.optimizer), None
        )
        # A gradient that was scaled down in between is a momentum of the script's own.
        kept = [n for n in numbers if numbers[n] & spent.get(n, set()) and numbers[n] - spent[n] and n in latest]
        if before and not before.step.skipped:
            held = before.step.gradients
            kept = [name for name in kept if (old := held.get(name)) and latest[name].norm > 0.999 * old.norm]
            if kept:
                summary = f"optimizer step {window.number} applies the gradients of step {before.number} again"
                detail = "steps on gradients that were not reset after the step before"
                ledger.mismatch("gradients-not-zeroed", summary, detail, window.location, window.number, tuple(kept))
        spent |= numbers


def _misscaled(window: Window, world: int) -> tuple[float, str] | None:
    """A framework promises the mean over the micro-batches. A script's own loop may sum them on purpose."""
    count, backward = len(window.micro_batches), window.micro_batches[0]
    factor = math.prod(backward.factors) / backward.scale
    framework = [caller for caller in backward.callers if caller != "lightning.manual_backward"]
    # For a loss that it takes to be divided by the global count, the Trainer also undoes DDP's average.
    undivided = any(math.isclose(factor, expected, rel_tol=1e-3) for expected in (1, world))
    if "transformers.training_step" in framework and undivided and _shares(window)[0] * count > 1.5 * factor:
        return count * factor, "is a mean over one micro-batch, and the Trainer takes it for a share of the step"
    twice = sum(math.isclose(divisor, count, rel_tol=1e-3) for divisor in backward.divisors) > 1
    twice = twice and (count > 2 or len(backward.terms) == 1)  # (a + b) / 2 is a mean of two terms
    if framework and twice and math.isclose(factor * count**2, 1, rel_tol=1e-3):
        return 1 / count, "is divided by the number of micro-batches, and the framework divides it again"
    return None


def _accumulation(windows: Sequence[Window], world: int, ledger: Ledger) -> None:
    """Only for a mean over each micro-batch: a sum has no right scale."""
    means = [w for w in windows if w.micro_batches and all(b.leading and b.leading.mean for b in w.micro_batches)]
    means = [window for window in means if len({backward.location for backward in window.micro_batches}) == 1]
    whole = max(means, key=lambda window: len(window.micro_batches), default=None)
    if not whole or len(whole.micro_batches) == 1:
        return
    full, where = len(whole.micro_batches), windows[0].backwards[0].loss_location if windows[0].backwards else None
    wrong = _misscaled(whole, world)
    if wrong and where == whole.micro_batches[0].location and wrong[0] > 1:
        # No line of the script takes part: it is how this release of the Trainer treats this model.
        ledger.limits.append(
            f"the scale of the loss: the Trainer makes the gradients of this model {wrong[0]:.3g} times those of one "
            "large batch. Set trainer.model_accepts_loss_kwargs = False if you want their mean"
        )
    elif wrong:
        summary = f"gradients are {wrong[0]:.3g} times those of one large batch from optimizer step {whole.number}"
        ledger.mismatch("accumulation-scale", summary, wrong[1], where, whole.number, _stepped(whole))
    divided = any(math.isclose(factor * full, 1, rel_tol=0.01) for factor in whole.micro_batches[0].factors)
    for window in means if divided else ():
        count = len(window.micro_batches)
        if count < full and all(math.isclose(each, _shares(whole)[0], rel_tol=0.01) for each in _shares(window)):
            summary = f"gradients are {count / full:.3g} times those of one large batch at step {window.number}"
            detail = f"is divided by {full} in a step that has only {count} of its {full} micro-batches"
            ledger.mismatch("short-accumulation-window", summary, detail, where, window.number, _stepped(window))


def _discarded(windows: Sequence[Window], ledger: Ledger) -> None:
    """Micro-batches from the step's own line that no step ever sees. Once may be a bad batch that was dropped."""
    used = {backward for window in windows for backward in window.micro_batches}
    wasteful = []
    for window in windows:
        kept = window.micro_batches[-1:]
        lost = [b for b in window.backwards if kept and b not in used and b.location == kept[0].location]
        # Sharpness-aware training runs the same batch twice, and an inner loop does not divide its loss.
        lost = [b for b in lost if b.inputs != kept[0].inputs and b.own.keys() == kept[0].own.keys()]
        if lost and any(math.isclose(divisor, len(window.backwards)) for divisor in kept[0].divisors):
            wasteful.append((window, len(lost)))
    if len(wasteful) > max(1, len(windows) / 2):
        window, count = wasteful[0]
        summary = f"each step leaves out {count} of its {len(window.backwards)} micro-batches"
        detail = "computes gradients that are reset before the optimizer steps"
        where = window.backwards[0].location
        ledger.mismatch("micro-batches-discarded", summary, detail, where, window.number, _stepped(window))


def _shares(window: Window) -> list[float]:
    return [backward.leading.gradient for backward in window.micro_batches if backward.leading]


def inspect(evidence: Evidence, ledger: Ledger) -> None:
    windows = [same[0] for same in evidence.steps]
    _without_gradient(evidence, ledger)
    _clip_before_unscale(windows, ledger)
    _stale_gradients(windows, ledger)
    if all(finding.bug != "gradients-not-zeroed" for finding in ledger.findings):
        _accumulation(windows, evidence.world, ledger)
        _discarded(windows, ledger)
