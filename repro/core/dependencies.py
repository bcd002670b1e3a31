"""What ddp-repro depends on. ``pyproject.toml`` is the only list of that, and a wheel carries a copy of the file."""

from __future__ import annotations

import ast
import re
from pathlib import Path


def declared() -> dict[str, str]:
    """Each dependency's name, and the releases that are admitted, such as ``>=0.10,<0.14``.

    This must work where no library is installed, and Python 3.10 has no TOML parser. The list is valid Python too.
    """
    packaged = Path(__file__).with_name("pyproject.toml")
    file = packaged if packaged.exists() else Path(__file__).parents[2] / "pyproject.toml"
    (listed,) = re.findall(r"^dependencies = (\[.*?^\])", file.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return dict(re.findall(r"([\w-]+)(.*)", requirement)[0] for requirement in ast.literal_eval(listed))
