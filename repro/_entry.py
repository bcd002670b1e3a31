"""The ``ddp-repro`` command. The wheel installs this file outside the package, as ``_ddp_repro_entry``.

With ``PYTHONPATH=.``, a plain ``import repro`` would run the user's own ``repro.py``.
"""

import os
import sys


def _hides_the_package(entry: str) -> bool:
    package = os.path.join(entry, "repro")
    if os.path.isfile(os.path.join(package, "__init__.py")):
        return not os.path.isfile(os.path.join(package, "catalogue", "entry.py"))
    return os.path.isfile(package + ".py")


def main() -> int:
    path = list(sys.path)
    sys.path[:] = [entry for entry in path if not _hides_the_package(entry)]
    try:
        from repro import cli
    finally:
        sys.path[:] = path
    return cli.main()
