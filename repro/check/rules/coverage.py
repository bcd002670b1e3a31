"""What the run could not show. Where the script crashed or hung, that explains the run's own gaps."""

from __future__ import annotations

from collections.abc import Iterator

from ...core import parity
from ...core.events.data import OutOfInputs
from ...core.events.process import Blind
from ...core.text import some
from ...core.trace import Trace
from ...launch.supervisor import Stop
from ..derived.agreement import agreement
from ..derived.parallelism import obstacle
from ..evidence import Evidence
from ..failures.ending import collapse, failures
from ..failures.hindrance import Hindrance
from ..finding import Doubt, Gap, Limit
from ..rule import Found, Needs, Topic, rule

# gloo's threads do this now and then as Python shuts down, after all the training.
_ABORT_AT_EXIT = "terminate called without an active exception"
_MOST_HOSTS = 5


def _hindrance(evidence: Evidence) -> Hindrance | None:
    end = collapse(evidence)
    return end.hindrance if end else None


@rule(Topic.RUN, Needs.A_RANK)
def sandbox_refused(evidence: Evidence) -> Iterator[Found]:
    if hindrance := _hindrance(evidence):
        yield Gap(hindrance.text, hindrance.doubt)


@rule(Topic.RUN, Needs.A_RANK)
def watching_failed(evidence: Evidence) -> Iterator[Found]:
    if not failures(evidence):
        for blind in evidence.of(Blind):
            yield Gap(f"{blind.subject} could not be watched ({blind.error})", Doubt.NOT_WATCHED)


def _why_steps_prove_nothing(evidence: Evidence) -> str:
    refusal = evidence.job.refusals.write
    counts = [len(trace.steps) for trace in evidence.traces]
    if refusal and not evidence.steps:
        return refusal.explanation
    if not any(counts):
        return "the script never stepped a torch.optim optimizer, so there is nothing to compare"
    if not evidence.steps:
        return "not every rank stepped an optimizer, so there is nothing to compare"
    together = []
    for windows in zip(*evidence.steps):
        together.append(Trace(tuple(window.step for window in windows)))
    reason = parity.proves_nothing(together, minimum_steps=1)
    was_cut_short = refusal or _hindrance(evidence)
    if not reason and len(set(counts)) > 1 and not evidence.of(OutOfInputs) and not was_cut_short:
        return f"the ranks took different numbers of optimizer steps ({', '.join(map(str, counts))})"
    return reason


@rule(Topic.RUN, Needs.A_RANK)
def steps_prove_nothing(evidence: Evidence) -> Iterator[Found]:
    reason = _why_steps_prove_nothing(evidence)
    if reason and not failures(evidence):
        yield Gap(reason, Doubt.NOTHING_COMPARED)


@rule(Topic.RUN, Needs.A_RANK)
def ranks_elsewhere(evidence: Evidence) -> Iterator[Found]:
    if len(evidence.traces) < evidence.world and not failures(evidence):
        yield Gap(
            f"only {len(evidence.traces)} of the {evidence.world} ranks were watched. Run check on every node, with a "
            "master address that they all reach",
            Doubt.RANKS_ELSEWHERE,
        )


@rule(Topic.RUN, Needs.A_RANK)
def ended_without_a_cause(evidence: Evidence) -> Iterator[Found]:
    job = evidence.job
    if collapse(evidence):
        return
    if job.stop is Stop.TIMED_OUT:
        yield Gap(
            f"no optimizer step came for {job.timeout:g} s. If the script needs longer, raise --timeout",
            Doubt.ENDED_EARLY,
        )
    elif job.stop is Stop.FAILED and any(rank.died for rank in job.ranks):
        yield Gap("a rank's process vanished", Doubt.ENDED_EARLY)
    elif job.status and not job.refusals.write and not (_ABORT_AT_EXIT in job.output and job.finished):
        yield Gap(f"the command exited with status {job.status}, although no rank was seen to fail", Doubt.ENDED_EARLY)


@rule(Topic.RUN, Needs.A_RANK)
def not_data_parallel(evidence: Evidence) -> Iterator[Found]:
    if evidence.steps and not evidence.of(Blind) and obstacle(evidence):
        yield Gap(
            f"gradients and weights: {obstacle(evidence)}, and only DDP, FSDP2 and a sync by hand can be judged",
            Doubt.UNKNOWN_STRATEGY,
        )


@rule(Topic.RUN, Needs.A_RANK)
def later_steps(evidence: Evidence) -> Iterator[Found]:
    job, rest = evidence.job, f"everything after optimizer step {len(evidence.steps) + len(evidence.overtime)}"
    if job.refusals.write:
        yield Limit(f"{rest}: {job.refusals.write.explanation}")
    elif not job.finished:
        yield Limit(rest)


@rule(Topic.SCOPE, Needs.A_RANK)
def went_on_without_a_server(evidence: Evidence) -> Iterator[Found]:
    hosts = list(dict.fromkeys(connection.host for connection in evidence.job.refusals.connections))
    if hosts and not _hindrance(evidence):
        yield Limit(f"what the job does when it reaches {some(hosts, _MOST_HOSTS)}, which takes --network")


@rule(Topic.SCOPE)
def left_out_of_comparisons(evidence: Evidence) -> Iterator[Found]:
    parting = agreement(evidence).parting
    if parting:
        yield Limit(f"the comparison with one process from step {parting.difference.step}, where the ranks part")
    if evidence.ignored:
        yield Limit(f"{some(sorted(evidence.ignored))}, which DDP was told to ignore")
    if evidence.private:
        yield Limit(f"{some(sorted(evidence.private))}, trained by an inner loop or on some ranks only")


@rule(Topic.SCOPE, Needs.A_RANK)
def never_checked(evidence: Evidence) -> Iterator[Found]:
    yield Limit("evaluation, and buffers that do not enter the loss, such as BatchNorm's statistics")
    yield Limit(
        "choices that look the same on purpose: a constant factor on the loss or the learning rate, and a loss or "
        "layer that compares the samples of one rank's batch"
    )
