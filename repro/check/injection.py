"""The environment that carries our code into every Python process of a job."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..core.errors import BadInput
from .probes import start

_SITE = str(Path(start.__file__).with_name("site"))


def require_command(command: Sequence[str], usage: str) -> None:
    """Refuse a launch command that cannot start, or that our code cannot reach."""
    if not command:
        raise BadInput(f"no launch command. Put yours after --, as in: {usage} -- torchrun --nproc-per-node 2 train.py")
    program = command[0]
    if not shutil.which(program):
        if os.path.isfile(program):
            raise BadInput(f"{program} is not executable. Give the whole launch command, as in: -- python {program}")
        raise BadInput(f"the command {program!r} does not exist. Check its spelling, and that it is on PATH.")
    if os.path.basename(program).startswith("python"):
        for argument in command[1:]:
            if not argument.startswith("-") or argument in ("-m", "-c"):
                break
            if re.fullmatch(r"-[bBdiOqsuv]*[IES]\w*", argument):
                raise BadInput(f"python {argument} ignores PYTHONPATH or sitecustomize, which we need. Leave it out.")


def environment(fixes: Sequence[str] = (), extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """This process's variables, with ours added. Fixes that an outer ``ddp-repro fix`` asked for are kept."""
    variables = {**os.environ, **(extra or {})}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [_SITE, variables.get("PYTHONPATH")]))
    wanted = dict.fromkeys([*variables.get(start.FIXES, "").split(), *fixes])
    if wanted:
        variables[start.FIXES] = " ".join(wanted)
    return variables
