"""The variables that tell a process about a second run. Each holds the folder of the first."""

import os

UNCOMPILED = "DDP_REPRO_CHECK_UNCOMPILED"
ALONE = "DDP_REPRO_CHECK_ALONE"


def make_a_world_of_one() -> None:
    """Of the processes that a launcher has started, the first is left."""
    if int(os.environ.get("RANK") or 0):
        os._exit(0)
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"):
        if name in os.environ:
            os.environ[name] = "1"
