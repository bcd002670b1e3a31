"""Commands such as ``torchrun`` for an environment that borrows their packages. The originals run another Python."""

from __future__ import annotations

import os
import shlex
from importlib.metadata import Distribution
from pathlib import Path

# A shell starts it, because a shebang cannot hold a long path or one with spaces. Python reads that line as a string.
_SCRIPT = """#!/bin/sh
'''exec' {python} "$0" "$@"
' '''
import importlib, operator, sys

if __name__ == "__main__":
    sys.exit(operator.attrgetter({function!r})(importlib.import_module({module!r}))())
"""


def add(package: Distribution, environment: Path) -> None:
    """A command that the environment has already stays."""
    python = shlex.quote(str(environment / "bin" / "python"))
    for command in package.entry_points.select(group="console_scripts"):
        script = environment / "bin" / command.name
        if not script.exists():
            text = _SCRIPT.format(python=python, module=command.module, function=command.attr)
            script.write_bytes(os.fsencode(text))  # it holds a path
            script.chmod(0o755)
