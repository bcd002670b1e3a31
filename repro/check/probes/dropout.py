"""Switches dropout off, for the experiments in which a sample must give the same gradient wherever it is."""

from __future__ import annotations

from typing import Any, Callable

import torch.nn.functional as F

from ...record.recorder import Patches

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def _keep_all(original: Callable[..., Any], input: Any, *args: Any, **kwargs: Any) -> Any:
    return input.clone()


def _attend_to_all(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 4:  # after the query, the key, the value and the mask
        return original(*args[:4], 0.0, *args[5:], **kwargs)
    return original(*args, **{**kwargs, "dropout_p": 0.0})


def switch_off(patches: Patches) -> None:
    for name in filter(vars(F).__contains__, _DROPOUTS):
        patches.around(F, name, _keep_all)
    if hasattr(F, "scaled_dot_product_attention"):  # from torch 2.0
        patches.around(F, "scaled_dot_product_attention", _attend_to_all)
