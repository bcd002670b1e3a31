"""The mean, in the steps that some ranks take under ``Join``, after the others have run out of inputs."""

from __future__ import annotations

from collections.abc import Iterator

from ...catalogue import Bug
from ...catalogue.entries.join import (
    join_accumulation,
    join_comm_hook,
    join_unused_zero_gradient,
    join_zero_stale_shard,
)
from ...core import parity
from ...core.events.backward import Expecting
from ...core.events.model import CommHookRegistered
from ..causes.unused import moved_by_zeros
from ..evidence import Evidence, agree
from ..finding import Doubt, Finding, Gap, Limit, Verified
from ..measurements.agreement import exempt
from ..measurements.fits import Fit, fit, fits
from ..measurements.multipliers import near
from ..measurements.replay import Replay, When
from ..rule import Found, Needs, RuleGroup, rule
from ..step_alignment import AfterJoin
from ..windows import Window


def _finding(bug: Bug, step: AfterJoin, seen: str, detail: str, names: tuple[str, ...] = ()) -> Finding:
    number = step.windows[0].number
    summary = f"{seen} at optimizer step {number}, when a rank has run out of inputs"
    return Finding(bug, summary, detail, step.left.location, number, names)


def _synced_backwards(window: Window) -> int:
    count = 0
    for backward in window.micro_batches:
        count += any(state.expecting is Expecting.SYNC for state in backward.wrappers.values())
    return count


def _ranks_agree(evidence: Evidence, step: AfterJoin) -> bool:
    for field in ("gradients", "before", "after"):
        tensors = []
        for window in step.windows:
            held = getattr(window.step, field)
            tensors.append({name: held[name] for name in held if name not in exempt(evidence)})
        if not agree(tensors):
            return False
    return True


def _wrong_sum(evidence: Evidence, step: AfterJoin, replayed: Replay, fitted: Fit) -> Finding | Gap | None:
    """Against the sum of the remaining ranks' own gradients, divided as the script has asked."""
    first, remaining = step.windows[0], len(step.windows) / evidence.world
    usual = fits(evidence).steps[0].fit.shares[0] if fits(evidence).steps else 1.0
    wanted = usual * (remaining if step.left.divides_by_all else 1.0)
    shares = [fitted.shares[window.position] for window in step.windows]
    if fitted.when and all(near(share, wanted) for share in shares):
        return None
    measure = replayed.against(replayed.total(fitted.when or When.AT_THE_STEP), lambda position, backward: wanted)
    seen = f"gradients differ from one process (relative difference {measure.error:.2g})"
    if not step.left.divides_by_all and evidence.of(CommHookRegistered):
        if _synced_backwards(first) > 1 or near(shares[0], usual * remaining):
            detail = "asks to divide by the ranks that still train, and the hook divides by all"
            return _finding(join_comm_hook.BUG, step, seen, detail, measure.parameters)
    elif step.left.divides_by_all and _synced_backwards(first) > 1:
        return _finding(join_accumulation.BUG, step, seen, "holds several synced backwards a step", measure.parameters)
    return Gap(f"the steps after a rank has run out of inputs: {parity.describe(measure)}", Doubt.GRADIENTS_CHANGED)


def _keeps_zeros(evidence: Evidence) -> bool:
    """Whether unused parameters have a gradient of zero anyway, as after ``zero_grad(set_to_none=False)``."""
    return any(map(moved_by_zeros, evidence.steps))


@rule(RuleGroup.MEAN, Needs.STEPS_OF_EVERY_RANK)
def steps_after_a_rank_ran_out(evidence: Evidence) -> Iterator[Found]:
    measures = []
    for step in evidence.after_join:
        if step.left.zero:
            detail = "has that rank step its shard of the optimizer, without the others' gradient"
            yield _finding(join_zero_stale_shard.BUG, step, "a part of the model gets a stale update", detail)
            return
        if step.windows[0].step.skipped:
            continue
        replayed = Replay(evidence, step.windows)
        if replayed.unseen or not _ranks_agree(evidence, step):
            why = "have gradients from no backward of theirs" if replayed.unseen else "differ, or are not finite"
            yield Gap(f"the steps after a rank has run out of inputs: the other ranks {why}", Doubt.GRADIENTS_CHANGED)
            return
        if (names := moved_by_zeros(step.windows)) and not _keeps_zeros(evidence):
            detail = "has that rank go on reporting them as used"
            yield _finding(join_unused_zero_gradient.BUG, step, "parameters that no rank has used move", detail, names)
            return
        if replayed.finite and not replayed.empty:
            fitted = fit(evidence, replayed)
            if wrong := _wrong_sum(evidence, step, replayed, fitted):
                yield wrong
                return
            measures.append(fitted.measure)
    if measures:
        yield Verified.by("under Join, the gradient is the remaining ranks' sum, divided as it was told", measures)
        yield Limit("the weight of each sample in the steps after a rank has run out of inputs")
