"""Fix for bagua-manual-optimization.

Around a manual training step, Lightning sets require_backward_grad_sync on the wrapper, as it would on
torch's DDP. Bagua's wrapper has only a read-only property, for a flag that belongs to wrapper.inner. So
the strategy overrides training_step, and gives its wrapper the missing setter.

Upstream: https://github.com/Lightning-AI/pytorch-lightning/issues/12534
Versions: pytorch-lightning 1.6.0 to 1.8.0. On later 1.x releases it changes nothing.
"""

from __future__ import annotations

from typing import Any, Callable

from .shared.patching import Cure, Patches, apply_and_undo

_FLAG = "require_backward_grad_sync"


def _training_step(original: Callable[..., Any], strategy: Any, /, *args: Any, **kwargs: Any) -> Any:
    wrapper = type(strategy.model)
    flag = getattr(wrapper, _FLAG, None)
    if isinstance(flag, property) and flag.fset is None:  # the wrapper keeps the setter after the undo
        writable = flag.setter(lambda model, value: setattr(model.inner, _FLAG, value))
        strategy.model.__class__ = type(wrapper.__name__, (wrapper,), {_FLAG: writable})
    return original(strategy, *args, **kwargs)


@Cure
def give_bagua_a_setter(patches: Patches) -> None:
    try:
        from pytorch_lightning.strategies import BaguaStrategy
    except ImportError as error:
        raise RuntimeError(
            f"Bagua's strategy, which pytorch-lightning 1.6 to 1.9 have, is absent ({error}). Run without this fix."
        ) from error
    if "post_training_step" not in vars(BaguaStrategy):  # 1.8.1 has its own
        patches.around(BaguaStrategy, "training_step", _training_step)


apply, undo = apply_and_undo("bagua-manual-optimization", give_bagua_a_setter)
