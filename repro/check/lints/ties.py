"""Weights that the model ties, and that train apart. One process would share the fault."""

from __future__ import annotations

from collections.abc import Iterator

from ...catalogue.entries.training_loop import tied_weights_untied
from ...core.events.model import Untied
from ...core.text import some
from ..evidence import Evidence
from ..finding import Finding
from ..rule import Found, RuleGroup, rule


@rule(RuleGroup.UPDATES)
def ties_broken(evidence: Evidence) -> Iterator[Found]:
    for untied in evidence.of(Untied):
        summary = f"{some(untied.parameters)} were one parameter, and are trained apart"
        detail = "gives each layer a parameter of its own, and nothing ties them again"
        yield Finding(tied_weights_untied.BUG, summary, detail, untied.location, parameters=untied.parameters)
