"""Neither fault of ZeRO under Join can be cured without the other, so they share a change."""

from .join_zero_stale_shard import CHANGE

__all__ = ["CHANGE"]
