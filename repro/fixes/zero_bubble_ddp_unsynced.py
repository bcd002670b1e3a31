"""Fix for zero-bubble-ddp-unsynced.

A zero-bubble schedule computes the gradients of weights with ``autograd.grad`` and sets ``.grad`` itself, so the hooks
that tell DDP of a gradient never run. So after a stage's last pass for the weights, DDP is told of them all.

Upstream: pytorch#144530.
Versions: tested on torch 2.13 and 2.16.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.nn.parallel import DistributedDataParallel

from .shared.patching import Cure, Patches, apply_and_undo
from .shared.pipelines import pipeline_class
from .shared.wrappers import has_frozen_parameters, marking_ready


def _sync_stage(ddp: Any) -> None:
    parameters = ddp._build_params_for_reducer()[0]  # private, and the only list in the order of the reducer's indices
    if has_frozen_parameters(ddp):
        raise sync_after_the_weights.refusal("a weight was frozen after its stage was wrapped. Freeze it before.")
    if not ddp.find_unused_parameters and any(parameter.grad is None for parameter in parameters):
        raise sync_after_the_weights.refusal("a weight of a stage got no gradient. Set find_unused_parameters=True.")
    # The search for unused parameters must find none. DDP still leaves out a gradient that no replica has.
    uses_them_all = torch.cat([parameter.flatten()[:0] for parameter in parameters])
    marking_ready(ddp.reducer, reversed(range(len(parameters))), uses_them_all).backward()


def _weight_pass(original: Callable[..., None], stage: Any, bwd_chunk_id: int, last_backward: bool = False) -> None:
    by_autograd = stage.is_first and stage.dw_builder is None  # the first stage runs a whole backward here, which syncs
    if by_autograd or not (last_backward and stage.has_backward and isinstance(stage.submod, DistributedDataParallel)):
        return original(stage, bwd_chunk_id, last_backward)
    original(stage, bwd_chunk_id, False)
    _sync_stage(stage.submod)


@Cure
def sync_after_the_weights(patches: Patches) -> None:
    # Every kind of stage has this private base.
    stage = pipeline_class("stage", "_PipelineStageBase", "backward_weight_one_chunk")
    patches.around(stage, "backward_weight_one_chunk", _weight_pass)


apply, undo = apply_and_undo("zero-bubble-ddp-unsynced", sync_after_the_weights)
