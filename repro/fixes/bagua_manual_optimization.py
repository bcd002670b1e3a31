"""Fix for bagua-manual-optimization.

Around a manual training step, Lightning sets require_backward_grad_sync on the wrapper, as it would on
torch's DDP. Bagua's wrapper has only a read-only property, for a flag that belongs to wrapper.inner. So
the strategy overrides training_step, and gives its wrapper the missing setter.

Assumes that a subclass's own training_step calls its parent's. If not, Lightning's error stays, before any update.

Upstream: https://github.com/Lightning-AI/pytorch-lightning/issues/12534
Versions: pytorch-lightning 1.6.0 to 1.8.0. On later 1.x releases it changes nothing.
Cost: none.
Use: call apply() at the top level of the script, so that spawned ranks run it too.
"""

from __future__ import annotations

from typing import Any

_FLAG = "require_backward_grad_sync"
_strategy: Any = None


def _training_step(strategy: Any, *args: Any, **kwargs: Any) -> Any:
    wrapper = type(strategy.model)
    flag = getattr(wrapper, _FLAG, None)
    if isinstance(flag, property) and flag.fset is None:
        writable = flag.setter(lambda model, value: setattr(model.inner, _FLAG, value))
        strategy.model.__class__ = type(wrapper.__name__, (wrapper,), {_FLAG: writable})
    return super(_strategy, strategy).training_step(*args, **kwargs)


def apply() -> None:
    global _strategy
    try:
        from pytorch_lightning.strategies import BaguaStrategy
    except ImportError as error:
        raise RuntimeError(
            f"Bagua's strategy, which pytorch-lightning 1.6 to 1.9 have, is absent ({error}). Run without this fix."
        ) from error
    if "post_training_step" not in vars(BaguaStrategy):  # 1.8.1 has its own
        _strategy, BaguaStrategy.training_step = BaguaStrategy, _training_step


def undo() -> None:
    """Wrappers that have taken a step keep the setter."""
    global _strategy
    if _strategy is not None:
        del _strategy.training_step
        _strategy = None
