"""Faults of torch's pipelines and of accelerate that no comparison between the ranks can show."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...catalogue.entries.other_strategies import accelerate_clip_ignored, accelerate_fsdp_ignored
from ...catalogue.entries.pipelines import pipeline_divides_again, zero_bubble_loses_gradients
from ...catalogue.entries.sync import gradient_is_not_the_mean
from ...core.events.libraries import ClipLeftToDeepSpeed, DividedTwice, FsdpIgnored, PassedOver
from ..evidence import Evidence
from ..finding import Finding, Gap
from ..rule import Found, Needs, RuleGroup, rule


@rule(RuleGroup.LOST_GRADIENTS)
def schedule_loses_gradients(evidence: Evidence) -> Iterator[Found]:
    for lost in evidence.of(PassedOver):
        summary = "parameters shape the loss of a micro-batch, and get no gradient from it"
        detail = "runs a split backward that leaves them out"
        yield Finding(zero_bubble_loses_gradients.BUG, summary, detail, lost.location, 1, lost.parameters)
    for twice in evidence.of(DividedTwice):
        summary = "gradients are divided by the number of micro-batches twice"
        detail, covers = "runs two stages that share them", (gradient_is_not_the_mean.BUG,)
        yield Finding(pipeline_divides_again.BUG, summary, detail, twice.location, 1, twice.parameters, covers=covers)


@rule(RuleGroup.UPDATES)
def clip_ignored(evidence: Evidence) -> Iterator[Found]:
    for clip in evidence.of(ClipLeftToDeepSpeed):
        # An infinite limit only asks for the norm, as the HF Trainer does to log it.
        if math.isfinite(clip.asked) and not math.isclose(clip.asked, clip.applied):
            done = f"clipped at {clip.applied:g}" if clip.applied else "not clipped"
            summary = f"gradients are {done}, and the script asks for a limit of {clip.asked:g}"
            yield Finding(accelerate_clip_ignored.BUG, summary, "calls accelerator.clip_grad_norm_", clip.location)


@rule(RuleGroup.SCOPE, Needs.A_RANK)
def fsdp_ignored(evidence: Evidence) -> Iterator[Found]:
    """The training is sound, but it is not the job that was to be checked."""
    for ignored in evidence.of(FsdpIgnored)[:1]:
        summary = "the script asks for FSDP, and trains under DDP"
        yield Finding(accelerate_fsdp_ignored.BUG, summary, "builds the Accelerator", ignored.location, warning=True)
        yield Gap("the job under FSDP: accelerate does not use it on a CPU")
