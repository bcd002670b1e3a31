"""One self-contained page, from the JSON fields of a matrix run, a hunt or a check."""

from __future__ import annotations

import base64
import hashlib
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from .. import catalogue
from ..check.finding import Tried
from ..core.outcome import Environment, Failure, Measure, Verdict
from ..core.text import printable
from . import check_json, hunt, matrix_page, plot, summary
from .document import from_document, structure

_TEMPLATES = Path(__file__).with_name("templates")
# Each verdict has its own sign, so that nothing rests on colour.
SIGNS = {
    Verdict.MATCH: "✓",
    Verdict.MISMATCH: "≠",
    Verdict.CRASH: "✕",
    Verdict.HANG: "H",
    Verdict.INCONCLUSIVE: "?",
    Verdict.UNSUPPORTED: "·",
}


def _templates(*scripts: str) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters.update(shell=shlex.join, counted=summary.count)
    script = "\n".join((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("page.js", *scripts))
    templates.globals.update(
        signs=SIGNS,
        plot=plot,
        summary=summary,
        catalogue=catalogue,
        script=Markup(script),
        style=Markup((_TEMPLATES / "page.css").read_text(encoding="utf-8")),
        # The page's policy lets only this script run, and lets nothing be fetched.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return templates


def _matrix(document: Mapping[str, Any]) -> str:
    templates = _templates("grid.js", "matrix.js")
    panel = templates.get_template("panel.html")
    fields = matrix_page.fields(from_document(document), lambda shown: panel.render(vars(shown)))
    return templates.get_template("matrix.html").render(fields)


def _hunt(document: Mapping[str, Any]) -> str:
    return _templates().get_template("hunt.html").render(hunt=hunt, state=hunt.from_document(document))


def _check(document: Mapping[str, Any]) -> str:
    stack = document.get("environment") or {}
    lists: dict[str, list[object]] = {"command": [], "warnings": [], "gaps": [], "allowed": [], "not_checked": []}
    fixes = document.get("verified_fix") or []
    fields = {
        "check": {**lists, "reason": "", **document},
        "verdict": Verdict(document["verdict"]),
        "passed_or_failed": check_json.passed_or_failed(document),
        "tried": check_json.checkpoint(structure(document["checkpoint"], Tried)) if document.get("checkpoint") else "",
        "verified_fixes": fixes.split() if isinstance(fixes, str) else fixes,
        "stack": summary.stack(structure(stack, Environment)) if stack.get("torch") else "",
        "measures": structure(document.get("measures", ()), list[Measure]),
        "failures": structure(document.get("failures", ()), list[Failure]),
    }
    return _templates().get_template("check.html").render(fields)


def page(document: Mapping[str, Any]) -> str:
    if document.get("kind") == "hunt":
        return _hunt(document)
    return _check(document) if "findings" in document else _matrix(document)
