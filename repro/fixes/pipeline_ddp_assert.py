"""Fix for pipeline-ddp-assert.

To learn its shapes, a stage runs its module once outside ``no_sync``. That tells DDP to sync the next backward, which
is the first micro-batch's. The last one syncs too, and unless a forward comes between them, DDP records each parameter
twice in its order of gradients. So that forward runs under ``no_sync``, as every other forward of a stage does.

Upstream: no report found.
Versions: tested on torch 2.13 and 2.16.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.nn.parallel import DistributedDataParallel

from .shared.patching import Cure, Patches, apply_and_undo
from .shared.pipelines import pipeline_class


def _infer_shapes(original: Callable[..., Any], stage: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(stage.submod, DistributedDataParallel):
        return original(stage, *args, **kwargs)
    with stage.submod.no_sync():
        outputs = original(stage, *args, **kwargs)
    # As after a forward outside no_sync: the first micro-batch still gets the first replica's buffers.
    stage.submod.require_forward_param_sync = torch.is_grad_enabled()
    return outputs


@Cure
def infer_shapes_without_sync(patches: Patches) -> None:
    # Shape inference calls the module through this private method alone.
    patches.around(pipeline_class("stage", "PipelineStage", "_compute_outputs"), "_compute_outputs", _infer_shapes)


apply, undo = apply_and_undo("pipeline-ddp-assert", infer_shapes_without_sync)
