"""Fix for weight-stashing-inplace.

Autograd saves the weights themselves for the backward, and a pipeline stage overwrites them while
micro-batches are in flight. So each layer's forward runs on its own copy of its weights, through which
the gradients flow to the parameters. The version check stays on. It still guards every other tensor,
and a weight that is used without a call to the module that owns it.

Upstream: https://github.com/hku-systems/vpipe/issues/3
Versions: torch 1.5 and later.
Cost: a copy of the weights for each forward in flight, and two passes over them in each forward.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

_original: Any = None


def _trainable(module: Any) -> list[tuple[dict[str, Any], str, Any]]:
    # jit.trace would record the copies. Lightning's training_step runs inside the call, and may step the
    # optimizer, which would leave them stale.
    if not torch.is_grad_enabled() or torch._C._get_tracing_state() or hasattr(type(module), "training_step"):
        return []
    # Attention reads its output layer's weights, and never calls that layer.
    owners = module.modules() if isinstance(module, nn.MultiheadAttention) else [module]
    slots = [(owner._parameters, *item) for owner in owners for item in getattr(owner, "_parameters", {}).items()]
    # Not subclasses: lazy and sharded parameters are replaced during the call.
    return [(table, name, p) for table, name, p in slots if type(p) is nn.Parameter and p.requires_grad]


def apply() -> None:
    global _original
    if _original is not None:
        return
    call = _original = nn.Module.__call__

    def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        lent = [(table, name, p, p._version, p.clone()) for table, name, p in _trainable(module)]
        for table, name, _, _, copy in lent:
            table[name] = copy
        try:
            return call(module, *args, **kwargs)
        finally:
            for table, name, parameter, version, copy in lent:
                if table.get(name) is copy:
                    table[name] = parameter
                if parameter._version == version:  # keep what a layer wrote to its weights, as max_norm does
                    parameter.data.copy_(copy.data)

    nn.Module.__call__ = __call__


def undo() -> None:
    global _original
    if _original is not None:
        nn.Module.__call__, _original = _original, None
