"""Fix for zero-bubble-loses-gradients.

A zero-bubble schedule splits a backward into a pass for the inputs and a later one for the weights. Each looks the
stage's ``parameters()`` up in the graph. An FSDP2 unit that was sharded again after a forward gives its shards, which
are in no graph, so its weights are passed over. So every unit is gathered before either pass.

Upstream: no report found.
Versions: tested on torch 2.13 and 2.16.
"""

from __future__ import annotations

from typing import Any, Callable

from .shared.patching import Cure, Patches, apply_and_undo
from .shared.pipelines import pipeline_class


def _gather_first(original: Callable[..., Any], stage: Any, backward_type: str, *args: Any, **kwargs: Any) -> Any:
    from torch.distributed.fsdp import FSDPModule

    if backward_type != "full":
        units = [module for module in stage.submod.modules() if isinstance(module, FSDPModule)]
        if isinstance(stage.submod, FSDPModule):
            for unit in units:
                unit.unshard()
        elif any(parameter.requires_grad for unit in units for parameter in unit.parameters()):
            # The schedule puts off the reduction only in a stage that is a unit itself.
            raise gather_for_split_backwards.refusal(
                f"stage {stage.stage_index} has sharded layers, which would reduce their gradients before they are "
                "computed. Call fully_shard on the stage's own module too."
            )
    return original(stage, backward_type, *args, **kwargs)


@Cure
def gather_for_split_backwards(patches: Patches) -> None:
    # Every kind of stage has this private base. Before it had perform_reduce_grad, the backward itself reduced.
    stage = pipeline_class("stage", "_PipelineStageBase", "perform_reduce_grad")
    patches.around(stage, "backward_maybe_with_nosync", _gather_first)


apply, undo = apply_and_undo("zero-bubble-loses-gradients", gather_for_split_backwards)
