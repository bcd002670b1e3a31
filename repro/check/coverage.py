"""What the run could not show. Where the script crashed or hung, that explains the run's own gaps."""

from __future__ import annotations

from collections.abc import Iterator

from ..core import parity
from ..core.events.data import OutOfInputs
from ..core.events.model import Wrapped
from ..core.events.process import ProbeError
from ..core.events.sharding import Exchanged, Sharded, Sliced
from ..core.events.updates import InnerLoopSeen, StepBegan
from ..core.text import some
from ..core.trace import Trace
from ..launch.supervisor import Stop
from .evidence import Evidence, derived
from .failures.ending import failures, job_failure
from .failures.sandbox_causes import Interruption
from .finding import Doubt, Gap, Limit
from .measurements.agreement import agreement
from .measurements.redeal import dealt_again
from .measurements.replicas import peers, replicas
from .rule import Found, Needs, RuleGroup, rule

# gloo's threads do this now and then as Python shuts down, after all the training.
_ABORT_AT_EXIT = "terminate called without an active exception"
_MOST_HOSTS = 5


def _interruption(evidence: Evidence) -> Interruption | None:
    end = job_failure(evidence)
    return end.interruption if end else None


@rule(RuleGroup.RUN, Needs.A_RANK)
def sandbox_refused(evidence: Evidence) -> Iterator[Found]:
    if interruption := _interruption(evidence):
        yield Gap(interruption.text, interruption.doubt)


@rule(RuleGroup.RUN, Needs.A_RANK)
def watching_failed(evidence: Evidence) -> Iterator[Found]:
    if not failures(evidence):
        for probe_error in evidence.of(ProbeError):
            yield Gap(f"{probe_error.subject} could not be watched ({probe_error.error})", Doubt.NOT_WATCHED)


def why_steps_prove_nothing(evidence: Evidence) -> str:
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
    was_cut_short = refusal or _interruption(evidence)
    if not reason and len(set(counts)) > 1 and not evidence.of(OutOfInputs) and not was_cut_short:
        return f"the ranks took different numbers of optimizer steps ({', '.join(map(str, counts))})"
    return reason


@rule(RuleGroup.RUN, Needs.A_RANK)
def steps_prove_nothing(evidence: Evidence) -> Iterator[Found]:
    reason = why_steps_prove_nothing(evidence)
    if reason and not failures(evidence):
        yield Gap(reason, Doubt.NOTHING_COMPARED)


@rule(RuleGroup.RUN, Needs.A_RANK)
def ranks_elsewhere(evidence: Evidence) -> Iterator[Found]:
    if len(evidence.traces) < evidence.world and not failures(evidence):
        yield Gap(
            f"only {len(evidence.traces)} of the {evidence.world} ranks were watched. Run check on every node, with a "
            "master address that they all reach",
            Doubt.RANKS_ELSEWHERE,
        )


@rule(RuleGroup.RUN, Needs.A_RANK)
def ended_without_a_cause(evidence: Evidence) -> Iterator[Found]:
    job = evidence.job
    if job_failure(evidence):
        return
    if job.stop is Stop.FAILED and any(rank.died for rank in job.ranks):
        yield Gap("a rank's process vanished", Doubt.ENDED_EARLY)
    elif job.status and not job.refusals.write and not (_ABORT_AT_EXIT in job.output and job.finished):
        yield Gap(f"the command exited with status {job.status}, although no rank was seen to fail", Doubt.ENDED_EARLY)


@derived
def obstacle(evidence: Evidence) -> str:
    """Why the steps cannot be compared, or the empty string."""
    watched = {rank.number for rank in evidence.job.ranks}
    if not all(watched.issuperset(shard.copy) for shard in evidence.of(Sharded)):
        return "some shards are on ranks that were not watched"
    if any(window.began.in_backward for window in evidence.windows):
        return "the optimizer steps within the backward"
    groups = set(map(len, peers(evidence)[0].values())) - {0}
    if groups and max(groups) < evidence.world and not evidence.of(Exchanged) and not evidence.of(Sliced):
        return "groups of ranks exchange nothing, and may train separate models"
    return ""


@rule(RuleGroup.RUN, Needs.A_RANK)
def steps_not_comparable(evidence: Evidence) -> Iterator[Found]:
    if evidence.steps and not evidence.of(ProbeError) and obstacle(evidence):
        yield Gap(f"gradients and weights: {obstacle(evidence)}", Doubt.UNKNOWN_STRATEGY)


@rule(RuleGroup.RUN, Needs.A_RANK)
def later_steps(evidence: Evidence) -> Iterator[Found]:
    job, rest = evidence.job, f"everything after optimizer step {len(evidence.steps) + len(evidence.after_join)}"
    if job.refusals.write:
        yield Limit(f"{rest}: {job.refusals.write.explanation}")
    elif not job.finished:
        yield Limit(rest)


@rule(RuleGroup.SCOPE, Needs.A_RANK)
def went_on_without_a_server(evidence: Evidence) -> Iterator[Found]:
    hosts = list(dict.fromkeys(connection.host for connection in evidence.job.refusals.connections))
    if hosts and not _interruption(evidence):
        yield Limit(f"what the job does when it reaches {some(hosts, _MOST_HOSTS)}, which takes --network")


@rule(RuleGroup.SCOPE)
def left_out_of_comparisons(evidence: Evidence) -> Iterator[Found]:
    """Whatever is trained and not compared is a gap. An inner loop's tensors are samples rather than weights."""
    if agreement(evidence).divergence:
        yield Limit(
            f"the comparison with one process from step {agreement(evidence).steps + 1}, where the ranks diverge"
        )
    inner_loops = {loop.location for loop in evidence.of(InnerLoopSeen)}
    trained = {name: began.built for began in evidence.of(StepBegan) for name in began.trainable}
    if inner := sorted(name for name in evidence.private if trained[name] in inner_loops):
        yield Limit(f"{some(inner)}, which an inner loop trains")
    if private := sorted(evidence.private.difference(inner)):
        yield Gap(f"{some(private)}, which only some ranks train", Doubt.TRAINED_ON_SOME_RANKS)
    if any(window.began.pieces for window in evidence.steps[0]):
        yield Limit("frozen weights in flat shards, and which layers a parameter group's settings reach within them")
    if frozen := sorted({name for wrap in evidence.of(Wrapped) for name in wrap.ignored} - trained.keys()):
        yield Limit(f"{some(frozen)}, which are not trained, and which DDP was told to ignore")


@rule(RuleGroup.SCOPE, Needs.A_RANK)
def never_checked(evidence: Evidence) -> Iterator[Found]:
    yield Limit("evaluation, BatchNorm's statistics over each rank's own batch, and buffers that do not enter the loss")
    if (
        evidence.steps
        and not failures(evidence)
        and len(replicas(evidence).readers) > 1
        and isinstance(why := dealt_again(evidence), str)
    ):
        yield Limit(f"whether a loss or a layer compares the samples of one rank's batch: {why}")
    yield Limit("a constant factor on the loss or the learning rate, which may be meant")
