"""Whether each rank's own gradient is the gradient of its loss, although it was recomputed or compiled."""

from __future__ import annotations

from collections.abc import Iterator

from ...catalogue.entries.checkpointing import checkpoint_drops_gradients, recomputation_differs
from ...catalogue.entries.compile import compile_changes_gradients
from ...core.events.reference import Compared, CompileUsed, GraphChecked, LeftCheckpoint, Proof, Recomputed
from ..evidence import Evidence
from ..finding import Doubt, Finding, Gap, Verified
from ..rule import Found, Needs, RuleGroup, rule
from ..uncompiled import first_gradients

_PROOFS = {Proof.EAGER: "the same graph in eager mode", Proof.FINITE_DIFFERENCE: "a finite difference of its forward"}
# Rows that nothing reads leave a result exactly as it was. A branch whose weights start near zero, as LoRA's, changes
# it by little, and its own gradient by much.
_SAME_RESULT = 1e-6


def _first_step_with(evidence: Evidence, event: object) -> int | None:
    for trace in evidence.traces:
        for moment in trace.moments:
            if moment.event is event:
                return moment.step + 1
    return None


def _differs(evidence: Evidence, wrong: Recomputed, since: Recomputed) -> Finding:
    step = _first_step_with(evidence, since)
    summary = (
        f"gradients are not those of the loss from optimizer step {step}: the backward recomputes other values "
        f"than the forward had (relative difference {wrong.error:.2g})"
    )
    detail, advice = "checkpoints a block that does not repeat itself", ""
    if wrong.forgets_random_state:
        detail = "checkpoints a block with preserve_rng_state=False, so its dropout draws new masks"
        advice = "Pass preserve_rng_state=True, which is the default."
    return Finding(recomputation_differs.BUG, summary, detail, wrong.location, step, advice=advice)


def _judge_line(evidence: Evidence, runs: list[Recomputed]) -> Finding | Gap | Recomputed:
    """Of the blocks that one line checkpoints. If they are sound, the comparison with the worst error."""
    where = f"the block that {runs[0].location or 'a library'} recomputes"
    runs = [run for run in runs if run.compared is not Compared.NOTHING]
    if not runs:
        return Gap(f"{where}: none of its values could be compared", Doubt.RECOMPUTATION_UNPROVEN)
    results = [run for run in runs if run.compared is Compared.RESULT]
    apart = [run for run in runs if run.error > run.bound]
    if not apart or (results and all(run.error <= _SAME_RESULT for run in results)):
        return max(results if apart else runs, key=lambda run: run.error)
    for run in apart:
        if run in results or run.forgets_random_state or (run.compared is Compared.LAYER and not results):
            return _differs(evidence, run, since=apart[0])
    return Gap(
        f"{where}: values inside it differ from the forward's (relative difference {apart[0].error:.2g}), and check "
        "cannot tell whether they reach the gradient",
        Doubt.RECOMPUTATION_UNPROVEN,
    )


@rule(RuleGroup.LOST_GRADIENTS, Needs.A_RANK)
def recomputed_otherwise(evidence: Evidence) -> Iterator[Found]:
    lines: dict[str | None, list[Recomputed]] = {}
    for run in evidence.of(Recomputed):
        lines.setdefault(run.location, []).append(run)
    judged = [_judge_line(evidence, runs) for runs in lines.values()]
    sound = [each for each in judged if isinstance(each, Recomputed)]
    yield from (each for each in judged if not isinstance(each, Recomputed))
    if sound and len(sound) == len(judged):
        worst = max(sound, key=lambda run: run.error)
        yield Verified("checkpoints recompute what the forward computed, in the first steps", worst.error, worst.bound)


@rule(RuleGroup.MISSING_GRADIENTS, Needs.A_RANK)
def left_a_checkpoint(evidence: Evidence) -> Iterator[Found]:
    for left in evidence.of(LeftCheckpoint)[:1]:
        step = _first_step_with(evidence, left)
        yield Finding(
            checkpoint_drops_gradients.BUG,
            f"a part of the loss gives no gradient from optimizer step {step}",
            "runs a reentrant checkpoint, and the loss uses a value that the block stored instead of returning it",
            left.location,
            step,
            advice="Return that value, such as an auxiliary loss, from the block, or pass use_reentrant=False.",
        )


@rule(RuleGroup.LOST_GRADIENTS)
def compiled_otherwise(evidence: Evidence) -> Iterator[Found]:
    graphs, whole = evidence.of(GraphChecked), first_gradients(evidence)
    wrong = next((graph for graph in graphs if graph.error > graph.bound), None)
    if wrong:
        summary = f"a compiled graph differs from {_PROOFS[wrong.proof]} (relative difference {wrong.error:.2g})"
        step = _first_step_with(evidence, wrong)
        yield Finding(compile_changes_gradients.BUG, summary, "compiles it", wrong.location, step)
        return
    if whole and not whole.holds:
        summary = f"the first gradient differs from a run without torch.compile (relative difference {whole.error:.2g})"
        location = evidence.of(CompileUsed)[0].location
        yield Finding(compile_changes_gradients.BUG, summary, "compiles the model", location, 1, whole.parameters)
        return
    for proof, reference in _PROOFS.items():
        proven = [graph for graph in graphs if graph.proof is proof]
        if proven:
            worst = max(proven, key=lambda graph: graph.error)
            yield Verified(f"each compiled graph's gradient, against {reference}", worst.error, worst.bound)
    unproven = next((graph for graph in graphs if graph.proof is Proof.NOTHING), None)
    if whole:
        yield Verified.by("each rank's first gradient, against a run without torch.compile", [whole])
    elif unproven:
        yield Gap(f"the gradient of a compiled graph: {unproven.obstacle}", Doubt.COMPILE_UNPROVEN)


@rule(RuleGroup.SCOPE)
def compiler_was_off(evidence: Evidence) -> Iterator[Found]:
    for used in evidence.of(CompileUsed):
        if used.switched_off:
            yield Gap(f"torch.compile, which {used.switched_off} has switched off. Unset it", Doubt.COMPILE_UNPROVEN)
