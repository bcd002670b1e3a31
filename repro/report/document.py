"""Matrix results to and from the fields of their JSON file. docs/formats.md describes them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeVar

from ..cell import Cell
from ..outcome import (
    Attempt,
    Comparison,
    Ending,
    Environment,
    Failure,
    Fixed,
    Measure,
    Outcome,
    Prediction,
    Results,
    Shard,
    Verdict,
)

_Data = TypeVar("_Data", Cell, Environment, Failure, Measure, Prediction, Shard)


def _outcome_fields(outcome: Outcome) -> dict[str, Any]:
    return {
        "id": outcome.cell.id,
        "cell": outcome.cell.settings(),
        **dataclasses.asdict(outcome.attempt),
        "bug": outcome.bug,
        "as_expected": outcome.as_expected,
        "expected": dataclasses.asdict(outcome.prediction),
        "surprise": outcome.surprise,
        "backend": outcome.backend,
        "device": outcome.device,
        "fixed": outcome.fixed and {"fixes": list(outcome.fixed.fixes), **dataclasses.asdict(outcome.fixed.attempt)},
    }


def to_document(results: Results) -> dict[str, Any]:
    return {
        "kind": "matrix",
        "environment": dataclasses.asdict(results.environment),
        "suite": results.suite,
        "arguments": list(results.arguments),
        "shard": results.shard and dataclasses.asdict(results.shard),
        "planned": results.planned,
        "seconds": results.seconds,
        "results": [_outcome_fields(outcome) for outcome in results.outcomes],
    }


def _build(kind: type[_Data], fields: Mapping[str, Any], **converted: Any) -> _Data:
    """Fields that a later release has added are passed over."""
    known = {field.name for field in dataclasses.fields(kind)}
    return kind(**{**{name: value for name, value in fields.items() if name in known}, **converted})


def measure_from(fields: Mapping[str, Any]) -> Measure:
    return _build(
        Measure,
        fields,
        comparison=Comparison(fields["comparison"]),
        error=math.inf if fields["error"] is None else float(fields["error"]),
        parameters=tuple(fields.get("parameters", ())),
    )


def failure_from(fields: Mapping[str, Any]) -> Failure:
    return _build(Failure, fields, ending=Ending(fields["ending"]))


def _attempt(fields: Mapping[str, Any]) -> Attempt:
    return Attempt(
        Verdict(fields["verdict"]),
        str(fields.get("reason") or ""),
        None if fields.get("max_error") is None else float(fields["max_error"]),
        tuple(map(measure_from, fields.get("measures", ()))),
        tuple(map(failure_from, fields.get("failures", ()))),
        dict(fields.get("evidence", {})),
        tuple(fields.get("notes", ())),
        float(fields.get("seconds", 0.0)),
    )


def _outcome(fields: Mapping[str, Any]) -> Outcome:
    expected, fixed = fields.get("expected", fields), fields.get("fixed")
    return Outcome(
        _build(Cell, fields["cell"]),
        _build(Prediction, expected, verdict=Verdict(expected["verdict"])),
        _attempt(fields),
        fields["backend"],
        fields["device"],
        fields["bug"],
        Fixed(tuple(fixed["fixes"]), _attempt(fixed)) if fixed else None,
        "" if fields["as_expected"] else fields.get("surprise") or "not as the catalogue predicted",
    )


def from_document(document: Mapping[str, Any]) -> Results:
    """Raises ``KeyError``, ``TypeError``, ``ValueError`` or ``AttributeError`` on anything else."""
    outcomes = tuple(map(_outcome, document["results"]))
    return Results(
        _build(Environment, document["environment"]),
        str(document.get("suite", "")),
        outcomes,
        int(document.get("planned", len(outcomes))),
        tuple(document.get("arguments", ())),
        _build(Shard, document["shard"]) if document.get("shard") else None,
        float(document.get("seconds", 0.0)),
    )
