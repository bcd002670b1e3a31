"""The variables that tell a process that it belongs to a further launch of the job."""

import enum
import os

UNCOMPILED = "DDP_REPRO_CHECK_UNCOMPILED"  # the folder of the first launch
TRIAL = "DDP_REPRO_CHECK_TRIAL"  # the plan of a launch on made-up gradients, as JSON
FIRST_STEP = "DDP_REPRO_CHECK_FIRST_STEP"  # set if only that is wanted, and without dropout
SINGLE_PROCESS = "DDP_REPRO_CHECK_SINGLE_PROCESS"  # set if the script is to run as one process
RESUME = "DDP_REPRO_CHECK_RESUME"  # under check-resume, the name of a Launch


class Launch(enum.Enum):
    """Of ``check-resume``. With ``--unshielded``, the one that saves runs ``ON_REAL_FILES``."""

    SAVING = enum.auto()
    ON_REAL_FILES = enum.auto()
    RESUMED = enum.auto()


def make_a_world_of_one() -> None:
    """Of the processes that a launcher has started, the first is left."""
    if int(os.environ.get("RANK") or 0):
        os._exit(0)
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"):
        if name in os.environ:
            os.environ[name] = "1"
