"""Which versions, and which builds of them, a search tries."""

import pytest
from toy_releases import BAD, CODE, GOOD, ends


def test_yanked_releases_and_prereleases_are_not_candidates(index, publish, search):
    publish("gb")
    index.publish("toy", "1.0.1", BAD, yanked=True)
    index.publish("toy", "1.1rc1", BAD)
    ran = search("1.0", "1.1")
    assert ends(ran) == (0, "boundary", "1.0", "1.1")
    assert "yanked, not tried 1.0.1" in ran.out
    assert "The change may lie in what was passed over between them: 1.0.1, 1.1rc1." in ran.json["summary"]
    assert ran.json["between"] == ran.json["passed_over"] == ["1.0.1", "1.1rc1"]


def test_nightlies_are_searched_when_an_end_is_one(index, search):
    for day, code in enumerate("ggggbbbb", 1):
        index.publish("toy", f"2.0.0.dev2026010{day}", CODE[code])
    ran = search("2.0.0.dev20260101", "2.0.0.dev20260108")
    assert ends(ran) == (0, "boundary", "2.0.0.dev20260104", "2.0.0.dev20260105")
    assert ran.json["between"] == []


@pytest.fixture
def nightlies(index):
    """Each day has a +cpu and a +cu128 build. The first breaks on day 4, and the second on day 2."""
    for build, days in (("cpu", "gggbb"), ("cu128", "gbbbb")):
        for day, code in enumerate(days, 1):
            if (build, day) != ("cpu", 2):
                index.publish("toy", f"2.0.dev{day}+{build}", CODE[code])


@pytest.mark.parametrize("bad", ["2.0.dev5+cpu", "2.0.dev5"])
def test_the_build_that_an_end_names_is_the_one_searched(nightlies, search, bad):
    ran = search("2.0.dev1+cpu", bad)
    assert ends(ran) == (0, "boundary", "2.0.dev3", "2.0.dev4")
    assert "bad 2.0.dev4+cpu" in ran.out


def test_a_release_without_that_build_is_skipped(index, search):
    index.publish("toy", "1.8+cpu", GOOD)
    index.publish("toy", "1.9+cu128", BAD)
    index.publish("toy", "1.10+cpu", BAD)
    ran = search("1.8+cpu", "1.10+cpu")
    assert (*ends(ran), ran.json["between"]) == (0, "range", "1.8", "1.10", ["1.9"])


@pytest.mark.parametrize(
    ("bad", "said"), [("2.0.dev5+cu128", "Give +cpu for both"), ("2.0.dev1+cu128", "two builds of 2.0.dev1")]
)
def test_ends_of_two_kinds_of_build_are_refused(nightlies, search, bad, said):
    ran = search("2.0.dev1+cpu", bad)
    assert (ran.status, said in ran.err) == (2, True)


def test_builds_that_are_named_after_their_commits_are_searched(index, search):
    for day, (commit, code) in enumerate(zip(["9f1", "1ab", "c33", "0de"], "ggbb"), 1):
        index.publish("toy", f"2.0.dev{day}+g{commit}", CODE[code])
    assert ends(search("2.0.dev1+g9f1", "2.0.dev4+g0de")) == (0, "boundary", "2.0.dev2", "2.0.dev3")


def test_a_build_that_the_index_lacks_is_replaced_and_said_so(publish, search):
    publish("gb")
    ran = search("1.0+cu117", "1.1+cu121")
    assert ends(ran) == (0, "boundary", "1.0", "1.1")
    assert "the index has no toy 1.0+cu117" in ran.err
