"""`bugs BUG --patch` prints one file that stands alone, from modules of which no two hold the same code."""

import ast
import collections
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from repro import catalogue, fixes
from repro.report.standalone_fix import standalone

WORKLOADS = Path(__file__).parents[1] / "workloads"


def top_level_names(tree):
    for statement in tree.body:
        if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            yield statement.name
        elif isinstance(statement, (ast.Assign, ast.AnnAssign)):
            yield from (n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        elif isinstance(statement, (ast.Import, ast.ImportFrom)):
            yield from (alias.asname or alias.name for alias in statement.names)


@pytest.mark.parametrize("bug", fixes.available())
def test_the_file_is_python_3_8_that_imports_nothing_of_ours_and_defines_each_name_once(cli, bug):
    status, output, _ = cli("bugs", bug, "--patch")
    tree = ast.parse(output, feature_version=(3, 8))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert (status, [node.module for node in imports if node.level or node.module.startswith("repro")]) == (0, [])
    names = collections.Counter(top_level_names(tree))
    assert (names["apply"], names["undo"], [name for name in names if names[name] > 1]) == (1, 1, [])


def test_no_two_modules_hold_the_same_function():
    homes = collections.defaultdict(list)
    for file in Path(fixes.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.FunctionDef) and len(node.body) > 1:
                homes[tuple(map(ast.dump, node.body))].append(f"{file.name}:{node.name}")
    assert len(homes) > 50
    assert [places for places in homes.values() if len(places) > 1] == []


def load(folder, bug):
    (folder / f"{bug}.py").write_text(standalone(catalogue.find(bug)))
    return str(folder / f"{bug}.py")


def test_each_file_applies_and_undoes_where_ddp_repro_cannot_be_imported(tmp_path):
    files = [load(tmp_path, bug) for bug in fixes.available() if bug != "bagua-manual-optimization"]
    (tmp_path / "repro.py").write_text("raise SystemExit('the file imported ddp-repro')")
    program = (
        "import runpy, sys\n"
        "for fix in map(runpy.run_path, sys.argv[1:]):\n"
        "    fix['apply'](); fix['apply']()\n"
        "    print(sum(bool(bugs) for _, bugs in sys._ddp_repro_cures.values()) > 0)\n"
        "    fix['undo'](); fix['undo']()\n"
        "print(any(bugs for _, bugs in sys._ddp_repro_cures.values()))"
    )
    done = subprocess.run([sys.executable, "-c", program, *files], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == [*["True"] * len(files), "False"], done.stderr


@pytest.mark.parametrize(
    ("bugs", "options"),
    [
        (["static-graph-accumulation"], {"static_graph": True}),
        (["checkpoint-ready-twice"], {"model": "checkpointed_twice"}),
        # Each file has its own copy of the search, and the first is taken off again.
        (["static-graph-changed", "unused-parameters"], {"branch": "never", "model": "opaque", "hook": "summing"}),
    ],
)
def test_the_files_cure_alone_and_together(launcher, tmp_path, bugs, options):
    files = [load(tmp_path, bug) for bug in bugs]

    def train():
        loaded = [runpy.run_path(file) for file in files]
        for fix in loaded:
            fix["apply"]()
        for fix in loaded[:-1]:
            fix["undo"]()
        return runpy.run_path(str(WORKLOADS / "ddp_in_company.py"))["run"]([], **options)

    assert max(launcher.run(train, backend="gloo").values()) < 1e-5
