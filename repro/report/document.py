"""Matrix results to and from the fields of their JSON file. docs/formats.md describes them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import cattrs

from ..core.outcome import Attempt, Expectation, Outcome, Results

_Data = TypeVar("_Data")

# It passes over the fields that a later release has added. Its plain errors name the field that is missing.
_CONVERTER = cattrs.Converter(detailed_validation=False)
# JSON has no infinity, so an error that is not finite is written as null.
_CONVERTER.register_structure_hook(float, lambda number, _: math.inf if number is None else float(number))
_CONVERTER.register_structure_hook_func(lambda kind: kind is object, lambda value, _: value)


def structure(fields: object, kind: type[_Data]) -> _Data:
    """Raises ``KeyError``, ``TypeError``, ``ValueError`` or ``AttributeError`` where they do not fit."""
    return _CONVERTER.structure(fields, kind)


def _fields(attempt: Attempt) -> dict[str, Any]:
    fields = dataclasses.asdict(attempt)
    if attempt.projection is None:
        del fields["projection"]
    return fields


def _flattened(outcome: Outcome) -> dict[str, Any]:
    """In the file, the fields of an attempt stand beside those of its cell, or of its fixes."""
    return {
        "id": outcome.cell.id,
        "cell": outcome.cell.settings(),
        **_fields(outcome.attempt),
        "bug": outcome.bug,
        **({"hidden": list(outcome.hidden)} if outcome.hidden else {}),
        "as_expected": outcome.as_expected,
        "expected": dataclasses.asdict(outcome.prediction),
        "surprise": outcome.surprise,
        "backend": outcome.backend,
        "device": outcome.device,
        "fixed": outcome.fixed and {"fixes": list(outcome.fixed.fixes), **_fields(outcome.fixed.attempt)},
    }


def _nested(result: Mapping[str, Any]) -> dict[str, Any]:
    fixed = result.get("fixed")
    return {
        **result,
        "attempt": {**result, "reason": result.get("reason") or ""},
        "prediction": result.get("expected") or {"verdict": result["verdict"], "bug": result["bug"]},
        "fixed": {**fixed, "attempt": fixed} if fixed else None,
        "surprise": "" if result["as_expected"] else result.get("surprise") or "not as the catalogue predicted",
    }


def to_document(results: Results) -> dict[str, Any]:
    """A later field is left out at its default, so that an earlier release's file is written back as it was."""
    environment = dataclasses.asdict(results.environment)
    for later in ("origins", "torchdata"):
        if not environment[later]:
            del environment[later]
    gate = {"expect": results.expect} if results.expect is Expectation.MATCH else {}
    return {
        "kind": "matrix",
        "environment": environment,
        "suite": results.suite,
        **gate,
        "arguments": list(results.arguments),
        "shard": results.shard and dataclasses.asdict(results.shard),
        "planned": results.planned,
        "seconds": results.seconds,
        "results": list(map(_flattened, results.outcomes)),
    }


def from_document(document: Mapping[str, Any]) -> Results:
    outcomes = list(map(_nested, document["results"]))
    return structure({"suite": "", "planned": len(outcomes), **document, "outcomes": outcomes}, Results)
