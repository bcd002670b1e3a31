"""Searches that cannot be run, and what they say."""

import sys
from pathlib import Path

import pytest
from toy_releases import BAD, GOOD


def test_an_end_without_its_python_is_an_error(index, publish, search):
    publish("g")
    index.publish("toy", "1.1", BAD, python=">=3.25")
    ran = search("1.0", "1.1")
    assert ran.status == 3
    assert "toy==1.1 needs Python 3.25" in ran.err
    assert "uv python install 3.25" in ran.err


def test_a_command_that_would_run_outside_the_environment_is_refused(publish, search):
    publish("gb")
    Path("tool").write_text(f"#!{sys.executable}\n")
    Path("tool").chmod(0o755)
    for program, said in [(sys.executable, "another Python"), ("./tool", "another Python"), ("pyhton", "executable")]:
        ran = search("1.0", "1.1", test=("--", program))
        assert ran.status == 3
        assert said in ran.err


def test_a_copy_on_pythonpath_is_refused(publish, search, tmp_path, monkeypatch):
    publish("gb")
    Path("toy.py").write_text(GOOD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    ran = search("1.0", "1.1")
    assert ran.status == 2
    assert "toy.py hides the release" in ran.err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("tyo --good 1.0 --bad 1.1 -- true", "unknown package 'tyo'"),
        ("toy==1 --good 1.0 --bad 1.1 -- true", "not a package name"),
        ("toy --good 1.0 --bad 1.7 -- true", "no toy 1.7. The nearest releases: 1.0, 1.1"),
        ("toy --good 1.0 --bad latest -- true", "'latest' is not a version"),
        ("toy --good 1.0 --bad 1.0.0 -- true", "both 1.0"),
        ("toy --good 1.0 --bad 1.1", "give one test"),
        ("toy --good 1.0 --bad 1.1 --bug unused-parameters -- true", "give one test"),
        ("toy --good 1.0 --bad 1.1 --bug unused-parameters --match x", "--match goes with a command"),
        ("toy --good 1.0 --bad 1.1 --bug unused-params", "Did you mean 'unused-parameters'"),
        ("toy --good 1.0 --bad 1.1 --match ( -- true", "not a regular expression"),
        ("toy --good 1.0 --bad 1.1 --timeout nan -- true", "not a number of seconds above 0"),
        ("toy --good 1.0 --bad 1.1 --confirm 0 -- true", "Give 1 or more"),
        ("toy --good 1.0 --bad 1.1 --with Toy==1.0 -- true", "which the search chooses"),
        ("toy --good 1.0 --bad 1.1 --with a=1 -- true", "not a requirement"),
        ("toy --good 1.0 --bad 1.1 --with nothing -- true", "unknown package 'nothing'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_built(publish, command, own_cache, arguments, said):
    publish("gb")
    ran = command("bisect", *arguments.split())
    assert ran.status == 2
    assert said in ran.err
    assert own_cache.stacks() == []


def test_an_unreachable_index_is_an_error_that_hides_the_password(index, search, monkeypatch):
    index.close()
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url.replace("//", "//me:secret@"))
    ran = search("1.0", "1.1")
    assert ran.status == 3
    assert "cannot reach the package index at http://***@127.0.0.1" in ran.err
    assert "secret" not in ran.err
