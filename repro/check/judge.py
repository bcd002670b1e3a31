"""From a finished job to a verdict."""

from __future__ import annotations

import re
from pathlib import Path

from .. import parity
from ..errors import BadInput
from ..outcome import Environment, Verdict
from ..text import some
from ..trace import Trace
from . import divergence, endings, schedule, sharding, shared, weighting
from .evidence import Evidence, arrange
from .finding import Judgement, Ledger
from .job import Job, Stop

_MISSING = re.compile(r"can't open file '(.*)': \[Errno 2\]|: No module named ([\w.]+)$|^\S+: (.*): No such file", re.M)
# gloo's threads do this now and then as Python shuts down, after all the training.
_ABORT_AT_EXIT = "terminate called without an active exception"
_ALWAYS = (
    "evaluation, and buffers that do not enter the loss, such as BatchNorm's statistics",
    "choices that look the same on purpose: a constant factor on the loss or the learning rate, and a loss or layer "
    "that compares the samples of one rank's batch",
)
_UNSANDBOXED = (
    "your files were shielded from Python, torch.save and safetensors only, because this system allows no mount "
    "namespace; other native code and programs could write to them"
)


def _tail(output: str) -> str:
    return "\n".join(line[:300] for line in output.strip().splitlines()[-15:])


def _without_ranks(job: Job, evidence: Evidence, timeout: float) -> Judgement:
    missing = _MISSING.search(job.output)
    own = [error for error in job.errors if error.place.location]
    if job.status and missing and not own:
        raise BadInput(f"{next(filter(None, missing.groups()))} does not exist. Check the launch command and folder.")
    if job.status and own:
        finding = endings.before_any_rank(own[0], evidence)
        return Judgement(Verdict.CRASH, finding.summary, findings=(finding,), not_checked=("all of training",))
    if job.status:
        reason = f"the command exited with status {job.status} before any rank had joined a process group"
    elif job.stop is Stop.TIMED_OUT:
        reason = f"no rank joined a process group within {timeout:g} s. If the script needs longer, raise --timeout"
    else:
        reason = (
            "the script is not distributed: no process joined a process group of two or more ranks. Start it with "
            "its launcher, as in torchrun --nproc-per-node 2, and without replacing PYTHONPATH"
        )
    failed = bool(job.status) or job.stop is Stop.TIMED_OUT
    return Judgement(Verdict.INCONCLUSIVE, reason, not_checked=("all of training",), output=_tail(job.output) * failed)


def _not_data_parallel(evidence: Evidence) -> str:
    """Why the ranks are not meant to hold the same model, or the empty string."""
    windows = [window for same in evidence.steps for window in same]
    wraps = [wrap for _, wrap in evidence.events("wrap")]
    called = {
        name for kind in ("backward", "begin") for _, seen in evidence.events(kind) for name in seen["collectives"]
    }
    shapes = [{name: held.shape for name, held in window.step.before.items()} for window in evidence.steps[0]]
    if any(window.sharded for window in windows):
        return "the parameters are sharded, as by FSDP or DeepSpeed"
    if any(wrap["ranks"] != evidence.world for wrap in wraps):
        return "DDP spans only a group of the ranks"
    if any(window.in_backward for window in windows):
        return "the optimizer steps within the backward"
    if not wraps and (called & {"send", "recv", "batch_isend_irecv"} or any(each != shapes[0] for each in shapes)):
        return "the ranks hold different parts of the model"
    if not wraps and called & {"all_to_all", "all_to_all_single"}:
        return "the ranks exchange activations, as in expert parallelism"
    return ""


def _compare(job: Job, evidence: Evidence, folder: Path, ledger: Ledger) -> None:
    obstacle = _not_data_parallel(evidence)
    if obstacle:
        ledger.gaps.append(f"every comparison: {obstacle}, and only plain data parallelism can be judged")
        return
    agreed = divergence.compare(evidence, ledger)
    if len(job.ranks) == evidence.world:
        divergence.compare_buffers(evidence, ledger)
        weighting.compare(evidence, agreed, folder, ledger)
        schedule.compare(evidence, all(rank.finished for rank in job.ranks), ledger)
    sharding.compare(evidence, ledger)
    shared.inspect(evidence, ledger)
    if agreed < len(evidence.steps):
        ledger.limits.append(f"the comparison with one process from step {agreed + 1}, where the ranks part")
    ignored = sorted({name for _, wrap in evidence.events("wrap") for name in wrap["ignored"]})
    if ignored:
        ledger.limits.append(f"{some(ignored)}, which DDP was told to ignore")
    if evidence.private:
        ledger.limits.append(f"{some(sorted(evidence.private))}, trained by an inner loop or on some ranks only")
    if any(window.compiled for window in evidence.steps[-1]):
        ledger.limits.append("torch.compile, which was switched off")


def _gaps_in_the_run(job: Job, evidence: Evidence, timeout: float) -> list[str]:
    gaps = [f"{blind['subject']} could not be watched ({blind['error']})" for _, blind in evidence.events("blind")]
    counts = [len(rank.trace.steps) for rank in job.ranks]
    together = [Trace(tuple(window.step for window in rank)) for rank in zip(*evidence.steps)]
    if not any(counts):
        gaps.append("the script never stepped a torch.optim optimizer, so there is nothing to compare")
    elif not together:
        gaps.append("not every rank stepped an optimizer, so there is nothing to compare")
    elif parity.proves_nothing(together, minimum_steps=1):
        gaps.append(parity.proves_nothing(together, minimum_steps=1))
    elif len(set(counts)) > 1 and not evidence.events("out_of_inputs"):
        gaps.append(f"the ranks took different numbers of optimizer steps ({', '.join(map(str, counts))})")
    if len(job.ranks) < evidence.world:
        gaps.append(f"only {len(job.ranks)} of the {evidence.world} ranks ran on this machine, under watch")
    if job.stop is Stop.TIMED_OUT:
        gaps.append(f"no optimizer step came for {timeout:g} s. If the script needs longer, raise --timeout")
    elif any(rank.died for rank in job.ranks) and job.stop is Stop.FAILED:
        gaps.append("a rank's process vanished")
    elif job.status and not (_ABORT_AT_EXIT in job.output and all(rank.finished for rank in job.ranks)):
        gaps.append(f"the command exited with status {job.status}, although no rank was seen to fail")
    return gaps


def judge(job: Job, folder: Path, timeout: float) -> Judgement:
    evidence = arrange([rank.trace for rank in job.ranks], job.ranks[0].world if job.ranks else 0)
    if not job.ranks:
        return _without_ranks(job, evidence, timeout)
    ledger, steps = Ledger(), len(evidence.steps)
    if steps and not evidence.events("blind"):
        _compare(job, evidence, folder, ledger)
    failures = endings.examine(job, evidence, ledger)
    gaps = list(dict.fromkeys(ledger.gaps if failures else [*_gaps_in_the_run(job, evidence, timeout), *ledger.gaps]))
    if not all(rank.finished for rank in job.ranks) or evidence.events("out_of_inputs"):
        ledger.limits.insert(0, f"everything after optimizer step {steps}")
    if ledger.findings:
        verdict, reason = ledger.findings[0].verdict, ledger.findings[0].summary
    elif gaps:
        verdict, reason = Verdict.INCONCLUSIVE, f"no fault found, but not all could be checked: {gaps[0]}"
    else:
        verdict, reason = Verdict.MATCH, f"no fault found in {steps} step{'s' * (steps != 1)}"
    stacks = evidence.events("stack")
    unexplained = job.status if not failures else ledger.findings[0].bug is None and not failures[0].traceback
    return Judgement(
        verdict,
        reason,
        steps,
        evidence.world,
        tuple(ledger.findings),
        (*gaps, *ledger.limits, *_ALWAYS, *([] if job.sandboxed else [_UNSANDBOXED])),
        tuple(ledger.measures),
        failures,
        Environment(**stacks[-1][1]) if stacks else None,
        _tail(job.output) if unexplained else "",
    )
