"""A search must not blame a release for its dependencies or its Python."""

import pytest
from toy_releases import BAD, GOOD, ends

from repro.versions import pythons


def test_a_dependency_that_broke_meanwhile_is_held_and_causes_no_boundary(index, publish, search):
    index.publish("dep", "1", GOOD, date="2024-12-01")
    index.publish("dep", "2", BAD, date="2025-01-15")
    publish([*["from dep import work"] * 3, "b"], requires=["dep"])
    ran = search("1.0", "1.3")
    assert ends(ran) == (0, "boundary", "1.2", "1.3")
    assert {trial["packages"]["dep"] for trial in ran.json["tried"]} == {"1"}
    assert "also differs nothing" in ran.out


def test_a_dependency_that_the_release_demands_is_named_as_the_cause(index, search):
    index.publish("dep", "1", GOOD, date="2024-12-01")
    index.publish("dep", "2", BAD, date="2025-01-15")
    index.publish("toy", "1.0", "from dep import work", requires=["dep"])
    index.publish("toy", "1.1", "from dep import work", requires=["dep>=2"], date="2025-02-01")
    ran = search("1.0", "1.1")
    assert ends(ran) == (0, "boundary", "1.0", "1.1")
    assert ran.json["differences"] == {"dep": {"good": "1", "bad": "2"}}
    assert "also differs dep 1 -> 2 control 1.0 is bad among its neighbour's packages" in ran.out


def test_a_dependency_that_only_the_date_changed_gives_no_boundary(index, search):
    for version, code, date in [("1", GOOD, "2024-12-01"), ("2", GOOD, "2025-01-15"), ("3", BAD, "2025-02-15")]:
        index.publish("dep", version, code, date=date)
    for minor, needs in enumerate(["dep", "dep>=2", "dep>=2"]):
        index.publish("toy", f"1.{minor}", "from dep import work", requires=[needs], date=f"2025-0{minor + 1}-01")
    ran = search("1.0", "1.2")
    assert ends(ran) == (1, "other_packages", None, None)
    assert "dep 2 -> 3" in ran.out


def test_a_release_that_cannot_import_with_the_held_packages_gets_those_of_its_date(index, publish, search):
    index.publish("dep", "1", date="2024-12-01")
    index.publish("dep", "2", "NEW = 1", date="2025-01-15")
    publish(["g", f"from dep import NEW\n{GOOD}", f"from dep import NEW\n{BAD}"], requires=["dep"])
    assert ends(search("1.0", "1.2")) == (0, "boundary", "1.1", "1.2")


def test_with_adds_a_package_to_every_release(index, publish, search):
    index.publish("extra", "1", date="2025-06-01")
    publish("gb")
    ran = search("1.0", "1.1", "--with", "extra==1", test=("--", "python", "-c", "import extra, toy; toy.work()"))
    assert ends(ran) == (0, "boundary", "1.0", "1.1")


def test_one_python_serves_both_ends_where_it_can(index, search):
    others = pythons.installed()[1:]
    if not others:
        pytest.skip("needs a second installed Python")
    index.publish("toy", "1.0", GOOD)
    index.publish("toy", "1.1", BAD, python=f"=={others[0].name}.*")
    ran = search("1.0", "1.1")
    assert {trial["python"] for trial in ran.json["tried"]} == {str(others[0].version)}


def test_a_change_of_python_is_not_blamed_on_the_release(index, search):
    if len(pythons.installed()) < 2:
        pytest.skip("needs a second installed Python")
    ours, other = pythons.installed()[:2]
    code = f"import sys\ndef work(): assert sys.version_info.minor == {ours.version.minor}"
    index.publish("toy", "1.0", code, python=f"=={ours.name}.*")
    index.publish("toy", "1.1", code)
    index.publish("toy", "1.2", code, python=f"=={other.name}.*")
    ran = search("1.0", "1.2")
    assert ends(ran) == (1, "other_packages", None, None)
    assert f"python {ours.version} -> {other.version}" in ran.out
