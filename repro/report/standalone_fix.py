"""A fix as one file for a user's project, with the modules that it imports from its package copied in."""

from __future__ import annotations

import ast
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from .. import fixes
from ..catalogue import Bug
from ..core.text import wrap

_USE = "call apply() at the top level of the script, so that spawned ranks run it too. undo() takes it off."
_OF_A_WHOLE_FIX = ("SETTING", "(apply, undo)")  # a fix that is brought along gives only its cure


@dataclass(frozen=True)
class _Module:
    docstring: str
    imports: list[ast.Import | ast.ImportFrom]
    code: str


def _read(path: Path, brought_along: bool) -> _Module:
    text = path.read_text(encoding="utf-8")
    tree, lines = ast.parse(text), dict(enumerate(text.splitlines(), start=1))
    imports = []
    for statement in tree.body:
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            imports.append(statement)
        elif statement is not tree.body[0]:
            assigned = ast.unparse(statement.targets[0]) if isinstance(statement, ast.Assign) else ""
            if not (brought_along and assigned in _OF_A_WHOLE_FIX):
                continue
        for number in range(statement.lineno, (statement.end_lineno or 0) + 1):
            del lines[number]
    return _Module(ast.get_docstring(tree) or "", imports, "\n".join(lines.values()).strip())


def _collect(path: Path, found: dict[Path, _Module], brought_along: bool = True) -> None:
    """Adds the module to ``found``, after those that it imports."""
    if path in found:
        return
    module = _read(path, brought_along)
    for statement in module.imports:
        if isinstance(statement, ast.ImportFrom) and statement.level:
            relative = f"{statement.module}".replace(".", "/") + ".py"
            _collect(path.parents[statement.level - 1] / relative, found)
    found[path] = module


def _imports(modules: list[_Module]) -> str:
    """Each once, in the usual three groups."""
    plain: dict[str, str] = {}
    names: dict[str, set[str]] = defaultdict(set)
    for module in modules:
        for statement in module.imports:
            if isinstance(statement, ast.Import):
                plain[ast.unparse(statement)] = statement.names[0].name
            elif statement.module and not statement.level:
                names[statement.module].update(map(ast.unparse, statement.names))
    lines = sorted(plain.items())
    lines += [(f"from {source} import {', '.join(sorted(names[source]))}", source) for source in sorted(names)]
    groups = defaultdict(list)
    for line, source in lines:
        groups[source != "__future__", source.partition(".")[0] not in sys.stdlib_module_names].append(line)
    return "\n\n".join("\n".join(groups[key]) for key in sorted(groups))


def standalone(bug: Bug) -> str:
    assert bug.fix
    found: dict[Path, _Module] = {}
    _collect(fixes.source(bug.id), found, brought_along=False)
    *needed, own = modules = list(found.values())
    notes = [wrap(bug.fix.cost, "Cost: "), wrap(_USE, "Use: "), "", "The cure is at the end, after what it needs."]
    sections = ['"""' + "\n".join([own.docstring, *notes]) + '\n"""\n\n' + _imports(modules)]
    for module in needed:
        heading = "\n".join(f"# {line}".rstrip() for line in f"--- {module.docstring}".splitlines())
        sections.append(f"{heading}\n\n{module.code}")
    return "\n\n\n".join([*sections, f"# --- The cure for {bug.id}.\n\n{own.code}"]) + "\n"
