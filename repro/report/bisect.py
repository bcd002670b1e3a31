"""The answer of a search, for the terminal and as JSON."""

from __future__ import annotations

from typing import Any

from packaging.version import Version

from ..text import labelled, printable, wrap
from ..versions.trial import Answer, Conclusion, Difference, Purpose, Result, Trial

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


def _in_order(answer: Answer) -> list[Trial]:
    return sorted((answer.good, answer.bad), key=lambda trial: Version(trial.version))


def comparison(answer: Answer) -> str | None:
    if not answer.conclusion.answered or answer.package not in _UPSTREAM:
        return None
    repository, prefix = _UPSTREAM[answer.package]
    older, newer = _in_order(answer)
    return f"https://github.com/{repository}/compare/{prefix}{older.version}...{prefix}{newer.version}"


def _headline(answer: Answer) -> str:
    package, good, bad = answer.package, answer.good.version, answer.bad.version
    older, newer = (trial.version for trial in _in_order(answer))
    broke = newer == bad
    match answer.conclusion:
        case Conclusion.BOUNDARY if broke:
            return f"{package} {bad} broke it: good {good}, bad {bad}"
        case Conclusion.BOUNDARY:
            return f"{package} {good} fixed it: bad {bad}, good {good}"
        case Conclusion.RANGE:
            return (
                f"a range: it was {'broken' if broke else 'fixed'} after {package} {older}, and by {newer}. "
                "The releases between were skipped, or the failure changed in them."
            )
        case Conclusion.FAILURE_CHANGED if answer.between:
            return f"a range: the failure changed after {package} {older}, and by {newer}. It is seen in {bad}."
        case Conclusion.FAILURE_CHANGED if broke:
            return f"first seen in {package} {bad}, where the failure changed: {good} fails in another way"
        case Conclusion.FAILURE_CHANGED:
            return f"last seen in {package} {bad}; in {good} the failure changed"
        case Conclusion.NO_GOOD_RELEASE if answer.good.result is Result.UNSUPPORTED:
            return f"no boundary: there is no good release. {package} {bad} is bad, and {good} cannot run the test."
        case Conclusion.NO_GOOD_RELEASE:
            return (
                f"no boundary: the ends do not differ. {package} {older} and {newer} are both bad, "
                "so there is no good release to search from."
            )
        case Conclusion.NO_BAD_RELEASE if answer.good.result is answer.bad.result is Result.GOOD:
            return f"no boundary: the ends do not differ. {package} {older} and {newer} are both good."
        case Conclusion.NO_BAD_RELEASE:
            return f"no boundary: the ends do not differ. Neither {package} {older} nor {newer} shows that failure."
        case Conclusion.SWAPPED:
            return f"no boundary: {package} {good} is bad and {bad} is not. Swap --good and --bad."
        case Conclusion.FLAKY:
            version = answer.tried[-1].version
            results = ", then ".join(trial.result for trial in answer.tried if trial.version == version)
            return f"no boundary: the test is flaky. {package} {version} was {results}."
        case Conclusion.OTHER_PACKAGES:
            return (
                f"no boundary in {package}: the change between {older} and {newer} follows what is installed with them."
            )


def _side(trial: Trial) -> tuple[str, str]:
    text = f"{trial.version} ({trial.date or 'no date in the index'})"
    return trial.result.words, f"{text}: {trial.seen.detail}" if trial.seen.detail else text


def _difference(answer: Answer, difference: Difference) -> str:
    versions = [difference.good or "absent", difference.bad or "absent"]
    older, newer = versions if _in_order(answer)[0] is answer.good else reversed(versions)
    return f"{difference.package} {older} -> {newer}"


def _between(answer: Answer) -> str:
    results = {trial.version: trial.result.words for trial in answer.tried}
    return ", ".join(
        f"{version} ({results.get(version, 'not tried')})" for version in sorted(answer.between, key=Version)
    )


def text(answer: Answer) -> str:
    rows = [] if answer.conclusion is Conclusion.FLAKY else [_side(trial) for trial in _in_order(answer)]
    searched = any(trial.purpose is Purpose.CONFIRMATION for trial in answer.tried)
    if searched and answer.conclusion is not Conclusion.FLAKY:
        rows += [
            ("between", _between(answer)),
            ("yanked, not tried", ", ".join(answer.passed_over)),
        ]
        if answer.good.packages:
            differences = ", ".join(_difference(answer, each) for each in answer.differences)
            rows.append(("also differs", differences or "nothing"))
    if answer.control:
        finding = f"{answer.control.version} is {answer.control.result} among its neighbour's packages"
        rows.append(("control", f"{finding}, so the cause is in what also differs. Bisect that next."))
    rows.append(("changes", comparison(answer) or ""))
    width = max(len(trial.version) for trial in answer.tried)
    runs = [
        f"  {trial.version:<{width}}  {trial.result:<11}  {printable(str(trial.log))}"
        + ("" if trial.purpose is Purpose.SEARCH else f" ({trial.purpose})")
        for trial in answer.tried
    ]
    return "\n".join(filter(None, [wrap(_headline(answer)), labelled(rows), "runs", *runs]))


def trial_fields(trial: Trial) -> dict[str, Any]:
    return {
        "version": trial.version,
        "date": trial.date and str(trial.date),
        "result": trial.result,
        "detail": trial.seen.detail,
        "python": trial.python or None,
        "packages": dict(trial.packages),
        "log": str(trial.log),
    }


def fields(answer: Answer) -> dict[str, Any]:
    """``good`` and ``bad`` are null unless the search was answered, so that no script reads a false boundary."""
    answered = answer.conclusion.answered
    return {
        "package": answer.package,
        "conclusion": answer.conclusion,
        "summary": _headline(answer),
        "good": answer.good.version if answered else None,
        "bad": answer.bad.version if answered else None,
        "between": list(answer.between) if answered else [],
        "differences": {each.package: {"good": each.good, "bad": each.bad} for each in answer.differences},
        "comparison": comparison(answer),
        "tried": [{**trial_fields(trial), "purpose": trial.purpose} for trial in answer.tried],
    }
