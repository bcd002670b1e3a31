"""Whether each rank's own gradient is the gradient of its loss, although it was recomputed or compiled."""

from __future__ import annotations

from collections.abc import Iterator

from ...catalogue.entries import checkpoint_drops_gradients, compile_changes_gradients, recomputation_differs
from ...core.events.reference import CompileUsed, GraphChecked, LeftCheckpoint, Proof, Recomputed
from ..evidence import Evidence
from ..finding import Doubt, Finding, Gap, Verified
from ..rule import Found, Needs, Topic, rule
from ..uncompiled import first_gradients

_PROOFS = {Proof.EAGER: "the same graph in eager mode", Proof.FINITE_DIFFERENCE: "a finite difference of its forward"}


def _first_step_with(evidence: Evidence, event: object) -> int | None:
    for trace in evidence.traces:
        for moment in trace.moments:
            if moment.event is event:
                return moment.step + 1
    return None


@rule(Topic.LOST_GRADIENTS, Needs.A_RANK)
def recomputed_otherwise(evidence: Evidence) -> Iterator[Found]:
    blocks = evidence.of(Recomputed)
    wrong = next((block for block in blocks if block.error > block.bound), None)
    if wrong:
        step = _first_step_with(evidence, wrong)
        summary = (
            f"gradients are not those of the loss from optimizer step {step}: the backward recomputes other values "
            f"than the forward had (relative difference {wrong.error:.2g})"
        )
        detail, advice = "checkpoints a block that does not repeat itself", ""
        if wrong.forgets_random_state:
            detail = "checkpoints a block with preserve_rng_state=False, so its dropout draws new masks"
            advice = "Pass preserve_rng_state=True, which is the default."
        yield Finding(recomputation_differs.BUG, summary, detail, wrong.location, step, advice=advice)
    elif blocks:
        worst = max(blocks, key=lambda block: block.error)
        yield Verified("checkpoints recompute what the forward computed, in the first steps", worst.error, worst.bound)


@rule(Topic.MISSING_GRADIENTS, Needs.A_RANK)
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


@rule(Topic.LOST_GRADIENTS)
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


@rule(Topic.SCOPE)
def compiler_was_off(evidence: Evidence) -> Iterator[Found]:
    for used in evidence.of(CompileUsed):
        if used.switched_off:
            yield Gap(f"torch.compile, which {used.switched_off} has switched off. Unset it", Doubt.COMPILE_UNPROVEN)
