"""One standalone script a bug, and what the harness needs to know about each.

A script imports nothing from this package, and runs with ``python SCRIPT [VARIANT]``. For the harness it has:

- ``build(rank)``: the seeded model that a rank holds, or all of it for ``None``.
- ``train(model, variant, rank, device)``: one rank's training, in a process group that is ready.
- ``reference(model, variant, device)``: the same optimizer steps on one device.
- ``WORLD_SIZE``, ``NEEDS`` and ``VARIANTS``, and perhaps ``PINS``, ``NOTE``, ``WARNING`` and ``MISSED_STEPS``.
  These are literals, which are read here without running the script, because it imports torch.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import BadInput
from ..core.outcome import Verdict

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Variant:
    """One way to run a script: a trigger, a workaround or a near miss.

    ``expect`` is its verdict where ``bug`` is present, and elsewhere it matches. The catalogue says where that is,
    unless ``on`` does, as a requirement. ``warns`` says that it prints the script's ``WARNING`` until it is fixed.
    """

    name: str
    expect: Verdict
    why: str
    bug: str
    needs: tuple[str, ...] = ()
    on: str = ""
    warns: bool = False


@dataclass(frozen=True)
class Script:
    """The first variant is the report's own. ``pins`` install what a bare package name would not.

    ``missed_steps`` are the optimizer steps, counted from 0, that the last rank sits out under Join.
    """

    path: Path
    world_size: int
    variants: tuple[Variant, ...]
    pins: tuple[str, ...] = ()
    note: str = ""
    warning: str = ""
    missed_steps: tuple[int, ...] = ()

    @property
    def module(self) -> str:
        return f"{__name__}.{self.path.stem}"


def available() -> tuple[str, ...]:
    """The ids of the bugs that have a reproduction."""
    return tuple(sorted(path.stem.replace("_", "-") for path in _FOLDER.glob("[a-z]*.py")))


def script(bug_id: str) -> Script:
    if bug_id not in available():
        raise BadInput(
            f"{bug_id} has no reproduction. `ddp-repro bugs {bug_id}` describes it, "
            "and `ddp-repro bugs` marks those that have one with run."
        )
    path = _FOLDER / f"{bug_id.replace('-', '_')}.py"
    literals = _literals(path)
    variants = []
    for name, fields in literals["VARIANTS"].items():
        needs = (*literals["NEEDS"], *fields.get("needs", ()))
        variants.append(Variant(name, **{"bug": bug_id, **fields, "expect": Verdict(fields["expect"]), "needs": needs}))
    pins, note, warning = literals.get("PINS", ()), literals.get("NOTE", ""), literals.get("WARNING", "")
    return Script(path, literals["WORLD_SIZE"], tuple(variants), pins, note, warning, literals.get("MISSED_STEPS", ()))


def _literals(path: Path) -> dict[str, Any]:
    literals = {}
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
        name = getattr(target, "id", "")
        if name in ("WORLD_SIZE", "NEEDS", "VARIANTS", "PINS", "NOTE", "WARNING", "MISSED_STEPS"):
            literals[name] = ast.literal_eval(node.value)  # type: ignore[attr-defined]
    return literals
