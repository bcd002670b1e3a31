"""The table of torch's private names lists what the source uses, and the torch under test has what the table lists."""

import ast
import functools
import pickle
import re
from pathlib import Path

import pytest

import repro
from repro.launch.inside.job import Named
from repro.launch.launcher import Launcher
from repro.record import private_names
from repro.record.private_names import NAMES, PrivateName
from repro.versions.environments import stack

PACKAGE = Path(repro.__file__).parent
IN_RANKS = ("check/probes", "record", "fixes", "launch/inside", "matrix/training")
TABLE = "repro/record/private_names.py"

# The scan cannot tell whose a name is, so any that is not torch's must stand here.
NOT_TORCHS = {
    "Python": "_bootstrap _bootstrap_inner _config _current_frames _DummyThread _exit _fields _getframe _showwarnmsg",
    "importlib": "_initializing",
    "pytest": "_io _pytest _reprcompare _tw",
    "Lightning": "_dataloader _evaluate_stopping_criteria _forward_module _load_external_callbacks",
    "Hugging Face": "_determine_best_metric _indices _shared_state",
    "ours": "_Kind",
}
OUR_PREFIX = "_ddp_repro"


def words_of(text):
    """A string can be a name, a dotted path, or several of either. A sentence is none."""
    return re.findall(r"\w+", text) if re.fullmatch(r"[\w.|]+( [\w.|]+)*", text) and not text.endswith(".") else []


class Scan(ast.NodeVisitor):
    """Collects the names that a module looks up on anything else: as attributes, in imports, and in strings.

    Every string counts, as a name often reaches ``getattr`` or a patch by way of a loop or a constant.
    """

    def __init__(self, source):
        self.used, self.on_self, self.defined, self.constants = set(), set(), set(), {}
        self.visit(ast.parse(source))

    def visit_Attribute(self, node):
        if ast.unparse(node.value) not in ("self", "cls", "super()"):
            self.used.add(node.attr)
        elif isinstance(node.ctx, ast.Store):
            self.defined.add(node.attr)
        else:
            self.on_self.add(node.attr)
        self.generic_visit(node)

    def visit_FunctionDef(self, node):
        self.defined.add(node.name)
        self.generic_visit(node)

    def visit_Name(self, node):
        if isinstance(node.ctx, ast.Store):
            self.defined.add(node.id)

    def visit_Assign(self, node):
        if isinstance(node.value, ast.Constant):
            self.constants[ast.unparse(node.targets[0])] = str(node.value.value)
        self.generic_visit(node)

    def visit_Import(self, node):
        for alias in node.names:
            self.used.update(alias.name.split("."))

    def visit_ImportFrom(self, node):
        if not node.level:
            self.used.update(node.module.split("."))
            self.visit_Import(node)

    def visit_Constant(self, node):
        if isinstance(node.value, str):
            self.used.update(words_of(node.value))

    def visit_JoinedStr(self, node):
        text = ""
        for part in node.values:
            if isinstance(part, ast.Constant):
                text += part.value
            else:
                text += self.constants.get(ast.unparse(part.value), "unknown")
                self.visit(part.value)
        self.used.update(words_of(text))


def names_in(sources):
    """Each name, with a file that uses it. One on ``self`` counts if no source defines it: it is then inherited."""
    scans = {file: Scan(source) for file, source in sources.items()}
    defined = set().union(*(scan.defined for scan in scans.values()))
    found = {}
    for file, scan in scans.items():
        found.update(dict.fromkeys(scan.used | (scan.on_self - defined), file))
    return found


def is_private(name):
    return bool(re.match("_[A-Za-z]", name)) and not name.startswith(OUR_PREFIX)


@functools.cache
def sources():
    found = {}
    for folder in IN_RANKS:
        files = sorted((PACKAGE / folder).rglob("*.py"))
        assert files, f"{folder} has moved"
        found.update({str(file.relative_to(PACKAGE.parent)): file.read_text() for file in files})
    del found[TABLE]
    return found


@functools.cache
def used():
    return names_in(sources())


def listed():
    return {entry.name for entry in NAMES} | set(" ".join(NOT_TORCHS.values()).split())


def test_every_private_name_in_the_source_is_listed():
    unlisted = {name: file for name, file in used().items() if is_private(name) and name not in listed()}
    assert unlisted == {}, f"add each to {TABLE}, or to NOT_TORCHS"


def test_every_listed_name_is_still_used():
    assert listed() - used().keys() == set()


def test_every_name_that_is_given_to_read_is_in_the_table():
    """``read`` is silent about any other, and the scan asks only for names with an underscore."""
    given = set()
    for source in sources().values():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "private_names.read":
                given.add(ast.literal_eval(node.args[1]))
    assert "static_graph" in given
    assert given - {entry.name for entry in NAMES} == set()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("ddp.reducer._new()", {"_new"}),
        ("ddp._new = 1", {"_new"}),
        ("getattr(ddp, '_new', None)", {"_new"}),
        ("vars(ddp)['_new']", {"_new"}),
        ("for name in ('_new', 'old'): patches.around(ddp, name, f)", {"_new"}),
        ("after_import('torch._new.graph', f)", {"_new"}),
        ("from torch._new import _newer", {"_new", "_newer"}),
        ("import torch._new", {"_new"}),
        ("stem = '_new'\nhasattr(torch, f'{stem}_impl')", {"_new", "_new_impl"}),
        ("class Mine(Module):\n def f(self): self._new()", {"_new"}),
        ("class Mine:\n def _own(self): self._own(); self._kept = self._kept", set()),
        ("from .mine import _own\ngetattr(hooks, f'{kind}_hook').__name__", set()),
    ],
)
def test_the_scan_finds_a_name_however_it_is_spelt(source, expected):
    assert set(filter(is_private, names_in({"file": source}))) == expected


def test_a_range_includes_its_first_release_and_not_its_last():
    entry = PrivateName("torch", "_name", since=(2, 9), until=(2, 11))
    assert [entry.is_in((2, minor)) for minor in (8, 9, 10, 11)] == [False, True, True, False]


@pytest.mark.parametrize(("release", "told"), [((2, 0), 0), ((2, 1), 1), ((9, 0), 1)])
def test_read_tells_of_a_missing_name_only_where_the_release_should_have_it(monkeypatch, release, told):
    heard = []
    monkeypatch.setattr(private_names, "release", lambda: release)
    monkeypatch.setattr(private_names, "_listeners", [lambda name, error: heard.append(name)])
    assert (private_names.read(object(), "_pre_forward", "default"), heard) == (
        "default",
        ["torch's _pre_forward"] * told,
    )


def absent(launcher, entries, take_away=None):
    """Those of the entries that the launcher's torch should have and has not, each with the reason."""
    major, minor = launcher.environment.torch.split(".")[:2]
    names = [(entry.owner, entry.name) for entry in entries if entry.is_in((int(major), int(minor)))]
    launch = launcher.run(Named("torch_owners:absent"), names, take_away, backend="gloo")
    assert not launch.failures, launch.failures[0].traceback
    return pickle.loads(launch.reports[0].result)


def test_the_torch_under_test_has_every_name(launcher):
    assert absent(launcher, NAMES) == {}, f"adapt the code that uses each, and then its range in {TABLE}"


def test_a_name_that_is_taken_away_is_missed(launcher):
    entries = [entry for entry in NAMES if entry.owner == "a DDP wrapper"]
    found = absent(launcher, entries, take_away=("torch.nn.parallel.DistributedDataParallel", "_sync_final_model"))
    assert found == {("a DDP wrapper", "_sync_final_model"): "it is gone"}


@pytest.mark.stacks
@pytest.mark.parametrize("release", ["1.11.0", "2.0.1"])
def test_an_old_torch_has_every_name_of_its_time(release):
    environ = {"PYTHONPATH": str(Path(__file__).parent)}
    with stack([f"torch=={release}"], python="3.9") as python, Launcher(python=python, environ=environ) as launcher:
        assert absent(launcher, NAMES) == {}
