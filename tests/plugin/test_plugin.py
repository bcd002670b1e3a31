"""The plugin in someone else's project. ``spawn`` itself is in launch/test_spawn.py."""

import pytest

pytestmark = pytest.mark.launches

MODEL = """
import torch

def factory():
    model = torch.nn.Linear(8, 2)
    return model, list(torch.randn(8, 4, 8)), lambda model, batch: model(batch).square().mean()
"""
MATRIX = """
suites:
  mine:
    workload: my_model:factory
    framework: torch
    accumulate_grad_batches: 2
    static_graph: [false, true]
    checkpointing: [none, reentrant]
  unfixable: {framework: torch, strategy: fsdp2, workload: branch_by_rank}
"""
TESTS = """
import os, pytest
from repro.plugin import cells

@pytest.mark.parametrize("cell", [*cells("matrix.yaml", "mine"), *cells("matrix.yaml", "unfixable")])
def test_with_fixes(prove, cell):
    prove(cell)

@pytest.mark.parametrize("cell", cells("matrix.yaml", "mine", only=["checkpointing=none"]))
def test_as_it_is(prove, cell):
    prove(cell, expect="match")

def test_misused(prove):
    with pytest.raises(ValueError, match="prove takes one cell, and got a ParameterSet"):
        prove(cells("matrix.yaml", "mine")[0])

def imported_by():
    import slow_library
    return slow_library.IMPORTER, os.getpid()

def test_preloaded(spawn):
    (first, rank), (second, _) = spawn(imported_by)
    assert first == second != rank
"""


def test_a_matrix_file_becomes_tests_and_a_named_module_is_imported_once(pytester):
    folder = pytester.mkdir("checks")
    files = {"my_model.py": MODEL, "matrix.yaml": MATRIX, "test_ddp.py": TESTS}
    for name, text in {**files, "slow_library.py": "import os\nIMPORTER = os.getpid()"}.items():
        (folder / name).write_text(text)
    options = "-p", "repro.plugin", "--ddp-backend=gloo", "--ddp-preload=slow_library"
    result = pytester.runpytest_subprocess(*options, "-v")
    result.assert_outcomes(passed=5, failed=1, skipped=2, xfailed=1)
    result.stdout.fnmatch_lines(["crash (the catalogue expects static-graph-accumulation): *"])
    result.stdout.fnmatch_lines(
        [
            "*-static_graph-accumulate2-automatic-* PASSED (with the fix for static-graph-accumulation)*",
            "static-graph-accumulation: 1 cell (crash without the fix)",
        ]
    )
    selected = pytester.runpytest_subprocess("-p", "repro.plugin", "--collect-only", "-q", "-k", "static_graph")
    selected.stdout.fnmatch_lines(["3/9 tests collected*"])


@pytest.mark.suites
def test_a_module_that_cannot_be_preloaded_is_an_error_that_names_the_option(pytester):
    pytester.makepyfile(test_it="def test_it(spawn): spawn(int)", needy="import os; os.environ['NOT_SET']")
    result = pytester.runpytest_subprocess("-p", "repro.plugin", "--ddp-backend=gloo", "--ddp-preload=needy")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["--ddp-preload failed. *", "*cannot import needy*", "KeyError: 'NOT_SET'"])
