"""FSDP1, DeepSpeed and tensor parallelism. Their gradients cannot be read, but it may be known who shares the data."""

from __future__ import annotations

from typing import Any, Iterable

import torch.distributed as dist

from .ddp import Ddp
from .layout import Layout

# The attributes of a DTensor, of FSDP1's flat parameter and its views, and of a parameter under DeepSpeed's ZeRO-3.
_MARKS_OF_A_SHARD = ("to_local", "_is_flat_param", "_fsdp_flattened", "ds_id")


def _data_parallel_size(module: Any) -> int | None:
    """``None`` unless the module is the wrapper of FSDP1 or DeepSpeed."""
    kinds, held = {kind.__name__ for kind in type(module).__mro__}, vars(module)
    if "DeepSpeedEngine" in kinds:
        return int(held.get("dp_world_size") or 0)
    if "FullyShardedDataParallel" in kinds and "process_group" in held:
        replicas = held.get("_inter_node_pg")
        return held["process_group"].size() * (replicas.size() if replicas else 1)
    return None


class Unknown(Ddp):
    def __init__(self) -> None:
        self._deepspeed = False  # below ZeRO-3, its optimizer holds flat partitions that have no mark
        self._peers: tuple[int, ...] = ()

    def survey(self, modules: Iterable[Any]) -> dict[int, Any]:
        for module in modules:
            self._deepspeed = self._deepspeed or type(module).__module__.startswith("deepspeed.runtime")
            if _data_parallel_size(module) == dist.get_world_size():
                self._peers = tuple(range(dist.get_world_size()))
        return {}

    def manages(self, parameter: Any) -> bool:
        return self._deepspeed or any(hasattr(parameter, mark) for mark in _MARKS_OF_A_SHARD)

    def layout(self, parameter: Any) -> Layout:
        return Layout(readable=False, peers=self._peers)
