"""Results for the pages to show, made from the saved file of a real run."""

import dataclasses
import json
import random
from pathlib import Path

from repro.core.cell import Cell
from repro.core.outcome import Environment, Verdict
from repro.matrix.hunt.state import Family, HuntState
from repro.matrix.suites import load_suite
from repro.report import hunt

SAVED = Path(__file__).parents[1] / "data" / "results-format-1.json"
MARKUP = "</template></script></pre><img src=x onerror=\"document.title='ran'\"><b>bold</b>"


def saved():
    return json.loads(SAVED.read_text())


def of_cells(cells):
    """Each cell with errors and addresses of its own, so that the page compresses no better than a real one."""
    document, noise = saved(), random.Random(0)
    matched, crashed = json.dumps(document["results"][0]), json.dumps(document["results"][-1])
    document["results"] = []
    for cell in cells:
        result = json.loads(crashed if cell.static_graph and cell.skips_sync else matched)
        for measure in (result["fixed"] or result)["measures"]:
            measure["error"] = 10 ** noise.uniform(-9, -7)
        for failure in result["failures"]:
            failure["traceback"] += f"\nat {noise.getrandbits(64):#x}"
        document["results"].append({**result, "cell": cell.settings()})
    return {**document, "planned": len(cells)}


def core(times=1):
    cells = []
    for world_size in range(2, 2 + times):
        cells += [cell.changed({"world_size": world_size}) for cell in load_suite().cells()]
    return of_cells(cells)


def every_state():
    document = saved()
    _, mismatch, hang, inconclusive, unsupported, *_ = [r for r in document["results"] if r["verdict"] == "match"]
    wrong = {"comparison": "replay", "step": 2, "error": 0.5, "bound": 1e-5, "parameters": ["head.weight"]}
    stuck = {"rank": 1, "ending": "stuck", "type": "Stuck", "message": "in backward", "traceback": "train.py:7"}
    mismatch.update(verdict="mismatch", bug="gradients-not-averaged", reason="gradients differ", measures=[wrong])
    hang.update(verdict="hang", failures=[stuck], measures=[], as_expected=False, surprise="expected match, got hang")
    inconclusive.update(verdict="inconclusive", reason="the gradient scaler skipped every step")
    unsupported.update(verdict="unsupported", reason="accelerate has no fp16 on CPU", measures=[], evidence={})
    return document


def hunted():
    joined = Cell(framework="torch", static_graph=True, uneven_inputs="join")
    unknown = Family(joined, Verdict.CRASH, None, 2, MARKUP, "")
    accumulating = Cell(framework="torch", static_graph=True, accumulate_grad_batches=2)
    known = Family(accumulating, Verdict.CRASH, "static-graph-accumulation", 5, "an assert", "")
    flaky = dataclasses.replace(unknown, repeated=1)
    state = HuntState(Environment("2.13.0"), 0, 1.0, tried=40, runs=60, families=(known, unknown), flaky=(flaky,))
    return {"format": 1, **hunt.document(state)}


def checked(**fields):
    """With only the fields that the first release wrote, unless more are given."""
    summary = "ranks hold different gradients"
    finding = {"bug": "x", "summary": summary, "step": 2, "parameters": [MARKUP], "location": "train.py:42"}
    return {
        "format": 1,
        "command": ["python", "my train.py"],
        "verdict": "mismatch",
        "reason": summary,
        "findings": [{**finding, "advice": "call the wrapper"}],
        "not_checked": ["buffers"],
        "verified_fix": None,
        "measures": saved()["results"][0]["measures"],
        **fields,
    }
