"""The catalogue as Markdown: ``python -m repro.report.bugs_page > docs/bugs.md``."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from .. import catalogue, reproductions
from ..catalogue import Bug
from ..reproductions import Variant
from .bugs import original_stack, reproducible, versions

_INTRODUCTION = """\
# Known bugs

This page is generated from `repro/catalogue/` and `repro/reproductions/`. After changing either, run
`python -m repro.report.bugs_page > docs/bugs.md`.

| command | what it does |
|---|---|
| `ddp-repro bugs` | Lists the bugs. |
| `ddp-repro bugs BUG` | Shows one. With `--patch`, prints the file of its fix. |
| `ddp-repro run BUG` | Runs each variant of its reproduction on real ranks, and compares it with one device. |
| `ddp-repro run BUG --fix` | Does the same with the fix applied. Every variant must then match. |
| `ddp-repro run BUG --original` | Runs on the report's own stack, which uv builds once in a cached environment. |

`run` exits 0 if every variant goes as predicted below, and 1 if not. A crash counts only with the bug's own error.
On a release without the bug the prediction is `match`, and on a stack that cannot express a variant it is
`unsupported`. Bad input exits 2, and a stack that cannot be built exits 3. `--backend gloo` keeps the ranks on the
CPU, which an old torch needs beside a newer GPU.

Both commands take `--json FILE`. For `run`, the top-level `verdict`, `bug`, `error` and `max_error` are those of the
first variant, `variants` has them all, and `as_expected` covers them all.

A reproduction is one file that imports nothing from ddp-repro, so it can be pasted into an upstream issue.
`python SCRIPT [VARIANT]` starts its own ranks, and exits 0 only if their final weights match one device.
"""


def _plain(text: str) -> str:
    """Escape what Markdown would obey. An underscore inside a word is safe."""
    return re.sub(r"[*|<\[\\]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _variant_row(bug: Bug, variant: Variant) -> str:
    verdict = f"{variant.expect}{', with a warning' * variant.warns}"
    if variant.on:
        verdict += f" on {'every ' * variant.on.isalpha()}{variant.on}"
    if variant.bug != bug.id:
        verdict += f" ([{variant.bug}](#{variant.bug}))"
    return f"| `{variant.name}` | {verdict} | {_plain(variant.why)} |"


def _section(bug: Bug) -> Iterator[str]:
    facts = {
        "Cause": bug.cause,
        "Trigger": bug.trigger,
        "Versions": versions(bug),
        "Advice": bug.advice,
        "Fix": f"{bug.fix.summary}." if bug.fix else "",
        "Cost of the fix": bug.fix.cost if bug.fix else "",
        "Original stack": original_stack(bug),
    }
    yield f"\n## {bug.id}\n\n{_plain(bug.title)}.\n"
    yield from (f"- **{label}:** {_plain(text)}" for label, text in facts.items() if text)
    if bug.links:
        yield f"- **Links:** {', '.join(f'<{link}>' for link in bug.links)}"
    if reproducible(bug):
        script = reproductions.script(bug.id)
        link = f"[{script.path.name}](../repro/reproductions/{script.path.name})"
        yield f"\n{link} runs on {script.world_size} ranks. {_plain(script.note)}".rstrip()
        yield "\n| variant | without the fix | why |\n|---|---|---|"
        yield from (_variant_row(bug, variant) for variant in script.variants)


def page(bugs: Sequence[Bug]) -> str:
    lines = [_INTRODUCTION, "| bug | symptom | reproduction | fix |\n|---|---|---|---|"]
    for bug in bugs:
        has = " | ".join("yes" if present else "no" for present in (reproducible(bug), bug.fix))
        lines.append(f"| [{bug.id}](#{bug.id}) | {bug.symptom} | {has} |")
    return "\n".join([*lines, *(line for bug in bugs for line in _section(bug))]) + "\n"


if __name__ == "__main__":
    print(page(catalogue.bugs()), end="")
