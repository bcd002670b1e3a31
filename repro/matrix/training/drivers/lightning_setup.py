"""What the Trainer and Fabric share: running on ranks that are already launched."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from ....core.cell import Cell, Precision
from ....core.outcome import Environment
from . import gradient_scaler, release

if TYPE_CHECKING:
    from ....launch.inside.job import RankContext

_STANDALONE = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def imports(name: str, environment: Environment) -> tuple[str, ...]:
    """The package, and what it would otherwise import in every rank."""
    name = name if environment.lightning else _STANDALONE[name]
    return name, f"{name}.plugins.environments", "torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook"


def package(name: str) -> Any:
    return importlib.import_module(name if importlib.util.find_spec("lightning") else _STANDALONE[name])


def unsupported(cell: Cell, environment: Environment) -> str:
    version = environment.lightning or environment.pytorch_lightning or ""
    return f"the driver needs Lightning 2.0 or later, and this is {version}" if release(version) < (2, 0) else ""


def options(lightning: Any, cell: Cell, context: RankContext) -> dict[str, Any]:
    """Arguments for ``Trainer`` or ``Fabric``.

    Each rank is a node with one device. That holds for one GPU a rank, a shared GPU and a cluster alike.
    """
    plugins, environments, strategies = (
        importlib.import_module(f"{lightning.__name__}.{name}")
        for name in ("plugins", "plugins.environments", "strategies")
    )

    class Launched(environments.LightningEnvironment):  # type: ignore[name-defined]
        creates_processes_externally = True
        main_port = 0  # never used, as the process group exists

        def local_rank(self) -> int:
            return 0

        def node_rank(self) -> int:
            return context.rank

    # Callbacks that other packages register are no part of a cell, and the search for them is an eighth of its time.
    for name in ("trainer.connectors.callback_connector", "fabric"):
        module = sys.modules.get(f"{lightning.__name__}.{name}")
        if module and hasattr(module, "_load_external_callbacks"):
            vars(module)["_load_external_callbacks"] = lambda *group: []

    kind, _, index = context.device.partition(":")
    chosen = {
        "accelerator": kind,
        "devices": [int(index)] if index else 1,
        "num_nodes": cell.world_size,
        "strategy": strategies.DDPStrategy(cluster_environment=Launched(), **cell.ddp_options()),
    }
    if cell.precision is not Precision.FP16:
        return {**chosen, "precision": cell.precision.value}
    # On CPU, precision="16-mixed" falls back to bf16 with only a warning. The Trainer's plugin was renamed in 2.2.
    mixed = getattr(plugins, "MixedPrecision", None) or plugins.MixedPrecisionPlugin
    return {**chosen, "plugins": [mixed("16-mixed", kind, gradient_scaler(cell, context.device))]}
