"""Records the value by which each rank decides to stop, to lower its learning rate or to keep a checkpoint."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from ...core.events.decisions import MetricRead
from ...record.recorder import Patches
from . import places
from .imports import after_import
from .journal import RankJournal

_CALLBACKS = ("lightning.pytorch.callbacks", "pytorch_lightning.callbacks")
# The framework, module, class and method of each reader, and the position and name of the value among its arguments.
_READERS = (
    *(("Lightning", home, "EarlyStopping", "_evaluate_stopping_criteria", 0, "current") for home in _CALLBACKS),
    *(("Lightning", home, "ModelCheckpoint", "check_monitor_top_k", 1, "current") for home in _CALLBACKS),
    ("torch", "torch.optim.lr_scheduler", "ReduceLROnPlateau", "step", 0, "metrics"),
    ("transformers", "transformers.trainer", "Trainer", "_determine_best_metric", 0, "metrics"),
    ("transformers", "transformers.trainer_callback", "EarlyStoppingCallback", "check_metric_value", 3, "metric_value"),
)


def install(journal: RankJournal, patches: Patches) -> None:
    def watch(framework: str, home: str, reader: str, method: str, position: int, keyword: str) -> None:
        def read(original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(owner, *args, **kwargs)
            with journal.watching("a metric"):
                name, value = _named(owner, args[position] if len(args) > position else kwargs.get(keyword))
                if value is not None and journal.active:
                    journal.write(MetricRead(framework, reader, name, float(value), places.here()))
            return result

        owner = getattr(sys.modules[home], reader, None)
        if hasattr(owner, method):  # older releases decide elsewhere, and a warning is not worth a gap
            patches.around(owner, method, read)

    for row in _READERS:
        after_import(row[1], functools.partial(watch, *row))


def _named(owner: Any, value: Any) -> tuple[str, Any]:
    if not isinstance(value, dict):
        return str(getattr(owner, "monitor", "")), value
    name = str(owner.args.metric_for_best_model)  # the Trainer is given all its metrics
    return name, value.get(name if name.startswith("eval_") else f"eval_{name}")
