"""Names the cause of a hang, from where each rank waits and what it did before.

Each function knows one cause, and gives ``None`` if the evidence does not fit it. The last is true of any hang.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ...catalogue import Bug
from ...catalogue.entries.collectives import collective_mismatch, forward_on_one_rank, rank_local_stop, uneven_inputs
from ...catalogue.entries.fsdp import fsdp2_rank_branch
from ...catalogue.entries.join import join_skip_unused, join_static_graph_search, join_zero_accumulation
from ...catalogue.entries.resume import broadcast_load_hangs
from ...core.events.backward import BackwardRan
from ...core.events.data import BatchDrawn, JoinEnded, LoaderExhausted, OutOfInputs, PassBegan
from ...core.events.model import Wrapped
from ...launch.blame import in_the_minority
from ..causes.unused import awaited_parameters, has_static_graph, unused_parameter_bug
from ..evidence import Evidence, derived
from ..watched import Rank

# An epoch has just ended if no more than a step's last events have come since.
_RECENT_EVENTS = 3
_NOT_ON_EVERY_RANK = "waits in a collective that not every rank calls at this point"


@dataclass(frozen=True)
class HangDiagnosis:
    """``rank`` has the line to change, and ``detail`` is what that line does."""

    bug: Bug
    rank: Rank
    detail: str
    advice: str = ""  # where the catalogue's does not apply


def _in_ddp(rank: Rank) -> bool:
    return "DDP" in rank.waits_in or "FSDP" in rank.waits_in


def _backwards(rank: Rank) -> int:
    return rank.status.backwards


def _in_a_closing_call(rank: Rank) -> bool:
    return "barrier" in rank.waits_in or "destroy" in rank.waits_in


def _alone_in_a_collective(rank: Rank, ranks: Sequence[Rank]) -> bool:
    """Whether it waits in a collective of the script's own that the others are not in, and is no closing call."""
    if not rank.waits_in or _in_ddp(rank) or _in_a_closing_call(rank):
        return False
    for moment in rank.trace.moments[-_RECENT_EVENTS:]:
        if isinstance(moment.event, LoaderExhausted):
            return False
    return any(other.place.location != rank.place.location for other in ranks)


def _evaluating_alone(evidence: Evidence) -> HangDiagnosis | None:
    ranks = evidence.job.ranks
    evaluating = []
    for rank in filter(_in_ddp, ranks):
        if not rank.status.training and not rank.in_backward:
            evaluating.append(rank)
    if not 0 < len(evaluating) < len(ranks):
        return None
    if "FSDP" in evaluating[0].waits_in:
        detail = "calls the sharded model on some ranks only, and its forward gathers weights from all"
        return HangDiagnosis(forward_on_one_rank.BUG, evaluating[0], detail, "Call it equally often on every rank.")
    detail = "calls the DDP wrapper on some ranks only, and its forward syncs"
    return HangDiagnosis(forward_on_one_rank.BUG, evaluating[0], detail)


def _short_of_parameters(evidence: Evidence) -> HangDiagnosis | None:
    if has_static_graph(evidence) or not any(map(_in_ddp, evidence.job.ranks)):
        return None
    for rank in evidence.job.ranks:
        if awaited_parameters(rank) and not rank.in_backward:
            detail = "follows a backward that did not reach every parameter"
            return HangDiagnosis(unused_parameter_bug(evidence), rank, detail)
    return None


def _has_batches_left(rank: Rank) -> bool:
    """In its pass over the loader that fed its last backward."""
    loaders = [backward.feed.loader for backward in rank.trace.of(BackwardRan)[-1:]]
    left, is_open = None, False
    for event in (moment.event for moment in rank.trace.moments):
        if isinstance(event, PassBegan) and event.loader in loaders:
            left, is_open = event.length, True
        elif isinstance(event, BatchDrawn) and event.loader in loaders and left:
            left -= 1
        elif isinstance(event, LoaderExhausted) and left is None:
            is_open = False
    return is_open and left != 0


def _stopped_alone(evidence: Evidence) -> HangDiagnosis | None:
    """Another rank trains on, and this one does not, although it has not run out of data."""
    ranks = evidence.job.ranks
    ahead = max(ranks, key=_backwards)
    for rank in ranks:
        if _backwards(rank) == _backwards(ahead) or _in_ddp(rank) or not _has_batches_left(rank):
            continue
        if _alone_in_a_collective(rank, ranks):
            advice = f"{collective_mismatch.BUG.advice} If this rank has left the loop: {rank_local_stop.BUG.advice}"
            return HangDiagnosis(collective_mismatch.BUG, rank, _NOT_ON_EVERY_RANK, advice)
        detail = f"trains on after rank {rank.number} has stopped, with batches left in its loader"
        advice = rank_local_stop.BUG.advice
        if not rank.finished:
            advice += " If that rank is still in the loop, it calls a collective there that every rank must call."
        return HangDiagnosis(rank_local_stop.BUG, ahead, detail, advice)
    return None


def _too_slow(evidence: Evidence) -> HangDiagnosis | None:
    """torch's timeout has ended the others' wait for a rank that may only have been slow."""
    ranks = evidence.job.ranks
    for rank in ranks:
        busy = not (rank.waits_in or rank.finished or rank.error or rank.died)
        if busy and any(other.error and "Timed out" in other.error.text for other in ranks):
            detail = f"is where rank {rank.number} still was when the wait for it timed out"
            advice = "If that line is only slow, raise the timeout of init_process_group."
            return HangDiagnosis(collective_mismatch.BUG, rank, detail, advice)
    return None


def _ahead_by_a_batch(evidence: Evidence) -> HangDiagnosis | None:
    ranks = evidence.job.ranks
    training, others = [], []
    for rank in ranks:
        if _alone_in_a_collective(rank, ranks):
            return None
        if _in_ddp(rank) and "constructor" not in rank.waits_in:
            training.append(rank)
        else:
            others.append(rank)
    if training and others:
        ahead = max(training, key=_backwards)
        if not ahead.in_backward or max(map(_backwards, others)) < _backwards(ahead):
            return HangDiagnosis(uneven_inputs.BUG, ahead, "trains on a batch that another rank does not have")
    elif len(set(map(_backwards, ranks))) > 1:
        detail = "is reached after more batches than another rank has"
        return HangDiagnosis(uneven_inputs.BUG, max(ranks, key=_backwards), detail)
    return None


def _imitating_wrongly(evidence: Evidence) -> HangDiagnosis | None:
    """A rank that has run out under ``Join`` imitates other collectives than the rest call."""
    for rank in evidence.job.ranks:
        exits, wraps = rank.trace.of(OutOfInputs), rank.trace.of(Wrapped)
        if len(exits) == len(rank.trace.of(JoinEnded)):
            continue
        if exits[-1].zero and _backwards(rank) > len(rank.trace.steps):
            bug = join_zero_accumulation.BUG
        elif any(wrap.skips_unused for wrap in wraps):
            bug = join_skip_unused.BUG
        elif has_static_graph(evidence) and any(wrap.find_unused for wrap in wraps):
            bug = join_static_graph_search.BUG
        else:
            continue
        return HangDiagnosis(bug, rank, "has a rank that has run out of inputs call other collectives than the rest")
    return None


def _in_different_units(evidence: Evidence) -> HangDiagnosis | None:
    """All train in FSDP2's collectives on the same batch, so they must be running different layers."""
    ranks = evidence.job.ranks
    # gloo aborts a rank from one of its own threads, so nothing shows where that rank was.
    seen = [rank for rank in ranks if not rank.died]
    in_fsdp2 = bool(seen) and all("_fsdp_param_group.py" in rank.place.text for rank in seen)
    progress = {(len(rank.trace.steps), len(rank.trace.of(BackwardRan))) for rank in ranks}
    if not in_fsdp2 or len(progress) > 1:
        return None
    if len(seen) < len(ranks) and not all(rank.in_backward for rank in seen):
        return None
    return HangDiagnosis(fsdp2_rank_branch.BUG, seen[0], "reaches different layers on different ranks")


def _broadcasting_alone(evidence: Evidence) -> HangDiagnosis | None:
    """The traceback that ``explain`` knows, on one rank only."""
    bug = broadcast_load_hangs.BUG
    loading = [rank for rank in evidence.job.ranks if all(re.search(clue, rank.place.text) for clue in bug.clues)]
    if [rank.number for rank in loading] != [0]:
        return None
    return HangDiagnosis(bug, loading[0], "broadcasts the model's weights, and the other ranks have left the call")


def _in_different_collectives(evidence: Evidence) -> HangDiagnosis:
    ranks = evidence.job.ranks
    minority = in_the_minority({rank.number: rank.waits_in for rank in ranks if rank.waits_in})
    oddest = max(ranks, key=lambda rank: (_alone_in_a_collective(rank, ranks), rank.number in minority))
    return HangDiagnosis(collective_mismatch.BUG, oddest, _NOT_ON_EVERY_RANK)


@derived
def diagnose_hang(evidence: Evidence) -> HangDiagnosis:
    """The most particular cause that fits."""
    return (
        _broadcasting_alone(evidence)
        or _too_slow(evidence)
        or _imitating_wrongly(evidence)
        or _evaluating_alone(evidence)
        or _in_different_units(evidence)
        or _short_of_parameters(evidence)
        or _stopped_alone(evidence)
        or _ahead_by_a_batch(evidence)
        or _in_different_collectives(evidence)
    )
