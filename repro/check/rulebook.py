"""Asks every rule, and puts the answers in order."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass

from ..catalogue import Bug
from ..core.events.process import ProbeError
from ..core.outcome import Comparison, Measure
from . import coverage, failures, invariants, lints
from .evidence import Evidence
from .finding import Finding, Gap, Limit, Verified
from .measurements.replicas import one_rank_of_each
from .rule import Found, Needs, Rule, RuleGroup


@dataclass(frozen=True)
class Ruling:
    findings: tuple[Finding, ...]
    warnings: tuple[Finding, ...]
    gaps: tuple[Gap, ...]
    limits: tuple[str, ...]
    measures: tuple[Measure, ...]
    verified: tuple[Verified, ...]


@functools.cache
def all_rules() -> tuple[Rule, ...]:
    modules = [coverage]
    for package in (failures, invariants, lints):
        listed = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        modules += [importlib.import_module(module.name) for module in listed]
    return tuple(value for module in modules for value in vars(module).values() if isinstance(value, Rule))


def apply(evidence: Evidence, asked: Iterable[Rule] | None = None) -> Ruling:
    """Of all rules, unless some are ``asked``. The order in which they are given makes no difference."""
    met, answers = needs_met(evidence), {}
    for rule in all_rules() if asked is None else asked:
        if rule.needs in met:
            answers[rule] = tuple(
                rule.examine(one_rank_of_each(evidence) if rule.group is RuleGroup.DATA else evidence)
            )
    bugs: set[Bug | None] = set()
    for answer in answers.values():
        bugs.update(found.bug for found in answer if isinstance(found, Finding) and not found.warning)
    standing: list[Found] = []
    for rule in sorted(answers, key=_place_in_output):
        if bugs.isdisjoint(rule.superseded_by):
            standing += answers[rule]
    return ruling(standing)


def needs_met(evidence: Evidence) -> set[Needs]:
    met = {Needs.A_RANK}
    if evidence.steps and not evidence.of(ProbeError) and not coverage.obstacle(evidence):
        met.add(Needs.STEPS)
        if len(evidence.traces) == evidence.world:
            met.add(Needs.STEPS_OF_EVERY_RANK)
    return met


def _place_in_output(rule: Rule) -> tuple[int, str, int]:
    """By group, and within one as the rules are written."""
    return rule.group, rule.examine.__module__, rule.examine.__code__.co_firstlineno


def _place_of_measure(measure: Measure) -> tuple[bool, int, int]:
    """Those between the ranks come before those against one process."""
    between_ranks = measure.comparison in (Comparison.RANK_GRADIENTS, Comparison.RANK_WEIGHTS)
    return not between_ranks, measure.step, list(Comparison).index(measure.comparison)


def ruling(standing: Iterable[Found]) -> Ruling:
    """Only the first finding of a bug is kept, and no warning of a bug that is also a finding."""
    findings, gaps, limits, measures = [], [], [], []
    verified = []
    warnings: dict[Bug | None, Finding] = {}
    told: set[Bug | None] = set()
    for found in standing:
        if isinstance(found, Gap):
            gaps.append(found)
        elif isinstance(found, Limit):
            limits.append(found.text)
        elif isinstance(found, Measure):
            measures.append(found)
        elif isinstance(found, Verified):
            verified.append(found)
        elif found.warning:
            warnings.setdefault(found.bug, found)
        elif found.bug not in told:
            findings.append(found)
            told.update((found.bug, *found.covers))
    measures.sort(key=_place_of_measure)
    untold = tuple(warning for warning in warnings.values() if warning.bug not in told)
    return Ruling(tuple(findings), untold, tuple(dict.fromkeys(gaps)), tuple(limits), tuple(measures), tuple(verified))
