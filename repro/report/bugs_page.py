"""The catalogue as Markdown: ``python -m repro.report.bugs_page > docs/bugs.md``."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from .. import catalogue, reproductions
from ..catalogue import Bug, by_topic
from ..reproductions import Variant
from .bugs import export_command, original_stack, reproducible, symptoms, unreported, versions

_INTRODUCTION = """\
# Known bugs

This page is generated from `repro/catalogue/` and `repro/reproductions/`. After changing either, run
`python -m repro.report.bugs_page > docs/bugs.md`.

To find the entry for an error, give the log to [`ddp-repro explain`](explain.md). In the tables, `mismatch` is a
wrong result without an error, `run` marks a bug with a reproduction, and `fix` or `workaround` one with a patch.
"""

_COMMANDS = """\
## Commands

| command | what it does |
|---|---|
| `ddp-repro bugs` | Lists the bugs. |
| `ddp-repro bugs BUG` | Shows one. With `--patch`, prints its fix as one file. |
| `ddp-repro run BUG` | Runs each variant of its reproduction on real ranks, and compares it with one device. |
| `ddp-repro run BUG --fix` | Does the same with the fix applied. Every variant must then match. |
| `ddp-repro run BUG --original` | Runs on the report's own stack, which uv builds once in a cached environment. |

`run` exits 0 if every variant goes as its entry predicts, and 1 if not. A crash counts only with the bug's own error.
On a release without the bug the prediction is `match`, and on a stack that cannot express a variant it is
`unsupported`. Bad input exits 2, and a stack that cannot be built exits 3. `--backend gloo` keeps the ranks on the
CPU, which an old torch needs beside a newer GPU.

A workaround is a patch that only changes a setting, which is better changed in your own script.

Both commands take `--json FILE`. For `run`, the top-level `verdict`, `bug`, `error` and `max_error` are those of the
first variant, `variants` has them all, and `as_expected` covers them all. `workarounds` maps the id to
its setting, if the patch is one; `bugs` has the same as `fix.kind` and `fix.setting`.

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
    kind = bug.fix.kind if bug.fix else "fix"
    facts = {
        "Symptom": symptoms(bug),
        "Cause": bug.cause,
        "Trigger": bug.trigger,
        "Versions": versions(bug) if bug.affected else "",
        "Advice": bug.advice,
        **{f"With `{framework}`": cure for framework, cure in bug.cures},
        kind.capitalize(): f"{bug.fix.description}." if bug.fix else "",
        f"Cost of the {kind}": bug.fix.cost if bug.fix else "",
        "Original stack": original_stack(bug),
        "Upstream": "no report found" if unreported(bug) else "",
    }
    yield f"\n### {bug.id}\n\n{_plain(bug.title)}.\n"
    for label, text in facts.items():
        if text:
            yield f"- **{label}:** {_plain(text)}"
    if bug.links:
        yield f"- **Links:** {', '.join(f'<{link}>' for link in bug.links)}"
    if bug.example:
        yield f"- **Script:** `{export_command(bug)}`"
    elif reproducible(bug):
        script = reproductions.script(bug.id)
        link = f"[{script.path.name}](../repro/reproductions/{script.path.name})"
        yield f"\n{link} runs on {script.world_size} ranks. {_plain(script.note)}".rstrip()
        yield f"\n| variant | without the {kind} | why |\n|---|---|---|"
        for variant in script.variants:
            yield _variant_row(bug, variant)


def _index_row(bug: Bug) -> str:
    has = ["run"] * reproducible(bug) + ([bug.fix.kind] if bug.fix else [])
    return f"| [{bug.id}](#{bug.id}) | {_plain(bug.title)} | {symptoms(bug)} | {', '.join(has)} |"


def page(bugs: Sequence[Bug]) -> str:
    groups = by_topic(bugs)
    lines = [_INTRODUCTION, "| topic | bugs |\n|---|---|"]
    for topic, members in groups.items():
        lines.append(f"| [{topic.value}](#{topic.value.lower().replace(' ', '-')}) | {len(members)} |")
    lines.append(f"\n{_COMMANDS}".rstrip())
    for topic, members in groups.items():
        lines.append(f"\n## {topic.value}\n\n| bug | what happens | symptom | has |\n|---|---|---|---|")
        lines += map(_index_row, members)
        for bug in members:
            lines += _section(bug)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(catalogue.bugs()), end="")
