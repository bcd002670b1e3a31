"""The answer of a search, for the terminal and as JSON."""

from __future__ import annotations

from typing import Any

from packaging.version import Version

from ..core.text import labelled, printable, some, wrap
from ..versions.trial import DRIFT, Answer, Conclusion, Difference, Purpose, Result, Trial, short

_MOST_LISTED = 12  # a few lines of a terminal; the JSON has them all
# The repository on GitHub, and what its tags put before a version.
_UPSTREAM = {
    "torch": ("pytorch/pytorch", "v"),
    "torchvision": ("pytorch/vision", "v"),
    "lightning": ("Lightning-AI/pytorch-lightning", ""),
    "lightning-fabric": ("Lightning-AI/pytorch-lightning", ""),
    "pytorch-lightning": ("Lightning-AI/pytorch-lightning", ""),
    "transformers": ("huggingface/transformers", "v"),
    "accelerate": ("huggingface/accelerate", "v"),
    "numpy": ("numpy/numpy", "v"),
}


def comparison(answer: Answer) -> str | None:
    if not answer.conclusion.answered or answer.package not in _UPSTREAM or answer.of_commits:
        return None
    if any(Version(trial.version).is_devrelease for trial in answer.in_order):  # a nightly has no tag
        return None
    repository, prefix = _UPSTREAM[answer.package]
    older, newer = answer.in_order
    return f"https://github.com/{repository}/compare/{prefix}{older.version}...{prefix}{newer.version}"


def _results_of(version: str, answer: Answer) -> list[Result]:
    return [trial.result for trial in answer.tried if trial.version == version]


def _headline(answer: Answer) -> str:
    finding = _finding(answer)
    if not (answer.conclusion.answered and answer.passed_over):
        return finding
    return (
        f"{finding.rstrip('.')}. The change may lie in what was passed over between them: {some(answer.passed_over)}."
    )


def _finding(answer: Answer) -> str:
    package, good, bad = answer.package, answer.good.name, answer.bad.name
    older, newer = (trial.name for trial in answer.in_order)
    broke, kind = answer.broke, "commit" if answer.of_commits else "release"
    match answer.conclusion:
        case Conclusion.BOUNDARY if answer.bad.seen.symptom == DRIFT:
            return f"{package} {newer} moved the gradients: good {good}, bad {bad}"
        case Conclusion.BOUNDARY if broke:
            return f"{package} {bad} broke it: good {good}, bad {bad}"
        case Conclusion.BOUNDARY:
            return f"{package} {good} fixed it: bad {bad}, good {good}"
        case Conclusion.RANGE if answer.bad.seen.symptom == DRIFT:
            return (
                f"a range: the gradients moved after {package} {older}, and by {newer}. "
                f"The {kind}s between fail, or begin from other weights or batches."
            )
        case Conclusion.RANGE:
            return (
                f"a range: it was {'broken' if broke else 'fixed'} after {package} {older}, and by {newer}. "
                f"The {kind}s between were skipped, or the failure changed in them."
            )
        case Conclusion.FAILURE_CHANGED if answer.between:
            return f"a range: the failure changed after {package} {older}, and by {newer}. It is seen in {bad}."
        case Conclusion.FAILURE_CHANGED if broke:
            return f"first seen in {package} {bad}, where the failure changed: {good} fails in another way"
        case Conclusion.FAILURE_CHANGED:
            return f"last seen in {package} {bad}; in {good} the failure changed"
        case Conclusion.NO_GOOD_RELEASE if answer.good.result is Result.UNSUPPORTED:
            return f"no boundary: there is no good {kind}. {package} {bad} is bad, and {good} cannot run the test."
        case Conclusion.NO_GOOD_RELEASE:
            return (
                f"no boundary: the ends do not differ. {package} {older} and {newer} are both bad, "
                f"so there is no good {kind} to search from."
            )
        case Conclusion.NO_BAD_RELEASE if answer.good.result is answer.bad.result is Result.GOOD:
            return f"no boundary: the ends do not differ. {package} {older} and {newer} are both good."
        case Conclusion.NO_BAD_RELEASE:
            return f"no boundary: the ends do not differ. Neither {package} {older} nor {newer} shows that failure."
        case Conclusion.SWAPPED:
            return f"no boundary: {package} {good} is bad and {bad} is not. Swap --good and --bad."
        case Conclusion.FLAKY:
            last = answer.tried[-1]
            results = ", then ".join(_results_of(last.version, answer))
            return f"no boundary: the test is flaky. {package} {last.name} was {results}."
        case Conclusion.OTHER_PACKAGES:
            return (
                f"no boundary in {package}: the change between {older} and {newer} follows what is installed with them."
            )


def _side(trial: Trial, package: str) -> tuple[str, str]:
    installed = trial.packages.get(package, "")
    name = installed if "+" in installed else trial.name  # a release can have several builds
    text = f"{name} ({trial.date or 'no date in the index'}) {trial.subject or ''}".rstrip()
    return trial.result.words, f"{text}: {trial.seen.detail}" if trial.seen.detail else text


def _difference(answer: Answer, difference: Difference) -> str:
    versions = [difference.good or "absent", difference.bad or "absent"]
    older, newer = versions if answer.broke else reversed(versions)
    return f"{difference.package} {older} -> {newer}"


def _between(answer: Answer) -> str:
    phrases = []
    for version in answer.between:
        results = _results_of(version, answer)
        name = short(version) if answer.of_commits else version
        phrases.append(f"{name} ({results[-1].words if results else 'not tried'})")
    return some(phrases, _MOST_LISTED)


def _prereleases(answer: Answer) -> str:
    if not answer.prereleases:
        return ""
    return f"{some(answer.prereleases, _MOST_LISTED)}. To search them, give one as an end."


def text(answer: Answer) -> str:
    rows = [] if answer.conclusion is Conclusion.FLAKY else [_side(end, answer.package) for end in answer.in_order]
    searched = any(trial.purpose is Purpose.CONFIRMATION for trial in answer.tried)
    if searched and answer.conclusion is not Conclusion.FLAKY:
        rows += [
            ("between", _between(answer)),
            ("yanked, not tried", some(answer.yanked, _MOST_LISTED)),
            ("pre-releases, not tried", _prereleases(answer)),
            ("kept", ", ".join(f"{name} {version}" for name, version in answer.good.kept.items())),
        ]
        if answer.good.packages:
            differences = ", ".join(_difference(answer, each) for each in answer.differences)
            rows.append(("also differs", differences or "nothing"))
    if answer.control:
        finding = f"{answer.control.version} is {answer.control.result} among its neighbour's packages"
        rows.append(("control", f"{finding}, so the cause is in what also differs. Bisect that next."))
    rows.append(("changes", comparison(answer) or ""))
    return "\n".join(filter(None, [wrap(_headline(answer)), labelled(rows), _runs(answer)]))


def _runs(answer: Answer) -> str:
    version_width = max(len(trial.name) for trial in answer.tried)
    result_width = max(map(len, Result))
    lines = ["runs"]
    for trial in answer.tried:
        purpose = "" if trial.purpose is Purpose.SEARCH else f" ({trial.purpose})"
        log = printable(str(trial.log))
        lines.append(f"  {trial.name:<{version_width}}  {trial.result:<{result_width}}  {log}{purpose}")
    return "\n".join(lines)


def trial_fields(trial: Trial) -> dict[str, Any]:
    return {
        "version": trial.version,
        "date": trial.date and str(trial.date),
        "result": trial.result,
        "detail": trial.seen.detail,
        "python": trial.python or None,
        "packages": dict(trial.packages),
        "kept": dict(trial.kept),
        "subject": trial.subject,
        "log": str(trial.log),
    }


def fields(answer: Answer) -> dict[str, Any]:
    """``good`` and ``bad`` are null unless the search was answered, so that no script reads a false boundary."""
    answered = answer.conclusion.answered
    between = sorted((*answer.between, *answer.passed_over), key=Version) if answer.passed_over else [*answer.between]
    differences = {}
    for difference in answer.differences:
        differences[difference.package] = {"good": difference.good, "bad": difference.bad}
    return {
        "kind": "bisect",
        "package": answer.package,
        "conclusion": answer.conclusion,
        "summary": _headline(answer),
        "good": answer.good.version if answered else None,
        "bad": answer.bad.version if answered else None,
        "between": between if answered else [],
        "passed_over": answer.passed_over if answered else [],
        "differences": differences,
        "comparison": comparison(answer),
        "tried": [{**trial_fields(trial), "purpose": trial.purpose} for trial in answer.tried],
    }
