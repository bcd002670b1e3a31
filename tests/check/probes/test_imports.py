"""A probe patches a library once that is imported, in whichever order the script imports things."""

import importlib
import sys

import pytest

from repro.check.probes.imports import after_import


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Writes a module that calls ``meanwhile`` half way through its import, as one does that imports torch."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    (tmp_path / "some_library.py").write_text("import sys\nsys.meanwhile()\nclass Trainer: ...\n")

    def load(meanwhile=lambda: None):
        monkeypatch.setattr(sys, "meanwhile", meanwhile, raising=False)
        importlib.import_module("some_library")

    yield load
    sys.modules.pop("some_library", None)


def ask(seen):
    after_import("some_library", lambda: seen.append(sys.modules["some_library"].Trainer.__name__))


@pytest.mark.parametrize("when", ["before", "during", "after"])
def test_each_probe_sees_the_whole_module_once(library, when):
    seen = []

    def two_probes(now):
        for _ in range(2 if now == when else 0):
            ask(seen)

    two_probes("before")
    library(lambda: two_probes("during"))
    two_probes("after")
    assert seen == ["Trainer", "Trainer"]


def test_an_import_that_fails_keeps_its_error_and_is_seen_when_it_is_tried_again(library):
    seen = []
    with pytest.raises(ZeroDivisionError):
        library(lambda: ask(seen) or 1 / 0)
    assert seen == []
    library()
    assert seen == ["Trainer"]
