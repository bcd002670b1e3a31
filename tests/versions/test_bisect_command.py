"""What whole searches conclude, on real environments built from tiny wheels."""

from pathlib import Path

import pytest
from toy_releases import BAD, GOOD, TEST, ends, running


def test_finds_the_release_that_broke_it_in_logarithmic_steps(publish, search):
    publish("gggggggggbbb")
    ran = search("1.0", "1.11")
    assert ends(ran) == (0, "boundary", "1.8", "1.9")
    assert "toy 1.9 broke it" in ran.out
    assert "good 1.8 (2025-09-01) bad 1.9 (2025-10-01): exit status 1: ValueError: the bug" in ran.out
    assert "about 4 steps left" in ran.err
    runs = [(trial["purpose"], trial["version"]) for trial in ran.json["tried"]]
    assert runs[:2] == [("search", "1.11"), ("search", "1.0")]
    assert runs[-2:] == [("confirmation", "1.8"), ("confirmation", "1.9")]
    assert len(runs) <= 2 + 4 + 2
    for trial in ran.json["tried"]:
        assert trial["log"] in ran.out
        assert ("the bug" in Path(trial["log"]).read_text()) == (trial["result"] == "bad")


def test_finds_the_release_that_fixed_it(publish, search):
    publish("bbggg")
    ran = search("1.4", "1.0")
    assert ends(ran) == (0, "boundary", "1.2", "1.1")
    assert "toy 1.2 fixed it" in ran.out


@pytest.mark.parametrize(
    ("releases", "conclusion", "said"),
    [
        ("gbg", "no_bad_release", "both good"),
        ("bgb", "no_good_release", "no good release"),
        ("bbg", "swapped", "Swap --good and --bad"),
    ],
)
def test_ends_that_are_not_as_claimed_give_no_boundary(publish, search, releases, conclusion, said):
    publish(releases)
    ran = search("1.0", "1.2")
    assert ends(ran) == (1, conclusion, None, None)
    assert said in ran.out
    assert len(ran.json["tried"]) == 2


def test_releases_that_do_not_install_import_or_apply_give_a_range(index, publish, search):
    wheels = publish("ggisgbb")
    wheels[4].write_bytes(b"not a zip file")
    index.publish("toy", "1.4.1", BAD, requires=["no-such-dependency"])
    index.publish("toy", "1.4.2", BAD, python=">=3.25")
    ran = search("1.0", "1.6")
    assert ends(ran) == (0, "range", "1.1", "1.5")
    assert ran.json["between"] == ["1.2", "1.3", "1.4", "1.4.1", "1.4.2"]
    why = {trial["version"]: trial["detail"] for trial in ran.json["tried"] if trial["result"] == "skipped"}
    assert sorted(why) == ran.json["between"]
    assert "does not import: ModuleNotFoundError" in why["1.2"]
    assert why["1.3"] == "exit status 125"
    assert "no-such-dependency" in why["1.4.1"]
    assert "needs Python 3.25" in why["1.4.2"]
    assert "a range: it was broken after toy 1.1, and by 1.5" in ran.out


def test_a_broken_release_away_from_the_boundary_does_not_move_it(publish, search):
    publish("ggigb")
    assert ends(search("1.0", "1.4")) == (0, "boundary", "1.3", "1.4")


def test_match_reports_where_the_failure_changed(publish, search):
    publish("bbboo")
    ran = search("1.4", "1.0", "--match", "the bug")
    assert ends(ran) == (0, "failure_changed", "1.3", "1.2")
    assert "last seen in toy 1.2; in 1.3 the failure changed" in ran.out
    assert "KeyError: 'something else'" in ran.out
    assert "fixed" not in ran.out


def test_skips_where_the_failure_changed_give_a_range(publish, search):
    publish("bio")
    ran = search("1.2", "1.0", "--match", "the bug")
    assert "a range: the failure changed after toy 1.0, and by 1.2" in ran.out
    assert ran.json["between"] == ["1.1"]


def test_another_failure_among_bad_releases_is_not_taken_for_the_boundary(publish, search):
    publish("gbobb")
    assert ends(search("1.0", "1.4", "--match", "the bug")) == (0, "boundary", "1.0", "1.1")


def test_a_third_failure_is_not_taken_for_the_one_at_the_good_end(publish, search):
    publish("bbtbo")
    assert ends(search("1.4", "1.0", "--match", "the bug")) == (0, "failure_changed", "1.4", "1.3")


@pytest.mark.parametrize("options", [(), ("--match", "the bug")])
def test_a_dependency_that_is_missed_late_makes_no_boundary(publish, search, options):
    publish("ggmgb")
    assert ends(search("1.0", "1.4", *options)) == (0, "boundary", "1.3", "1.4")


def test_a_bad_end_that_does_not_match_gives_no_boundary(publish, search):
    publish("go")
    assert ends(search("1.0", "1.1", "--match", "the bug")) == (1, "no_bad_release", None, None)


@pytest.mark.parametrize("failing_run", [1, 2, 4])
def test_a_flaky_release_is_reported_as_flaky(publish, command, failing_run):
    flaky = f"""
def work():
    with open("runs", "a") as runs:
        runs.write("x")
        assert runs.tell() != {failing_run}
"""
    publish(["g", flaky, "b"])
    ran = command("bisect", "toy", "--good", "1.0", "--bad", "1.2", *TEST)
    assert ends(ran) == (1, "flaky", None, None)
    assert "the test is flaky. toy 1.1 was" in ran.out


@pytest.mark.suites
def test_a_hang_can_be_bisected_and_leaves_no_process(publish, search):
    detached = """
import subprocess, time
def work():
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print(child.pid, file=open("children", "a"), flush=True)
    time.sleep(600)
"""
    publish(["g", detached])
    ran = search("1.0", "1.1", "--timeout", 3)
    assert ends(ran) == (0, "boundary", "1.0", "1.1")
    assert "timed out after 3 s" in ran.out
    children = [int(pid) for pid in Path("children").read_text().split()]
    assert len(children) == 2
    assert not [pid for pid in children if running(pid)]


def test_a_slow_release_is_not_blamed_for_a_crash(publish, search):
    publish("gghgb")
    assert ends(search("1.0", "1.4", "--timeout", 3)) == (0, "boundary", "1.3", "1.4")


def test_a_known_package_gets_a_link_to_its_changes(index, command):
    index.publish("accelerate", "1.0.0", BAD)
    index.publish("accelerate", "1.1.0", GOOD)
    test = ("--", "python", "-c", "import accelerate; accelerate.work()")
    ran = command("bisect", "accelerate", "--good", "1.1.0", "--bad", "1.0.0", *test)
    assert "https://github.com/huggingface/accelerate/compare/v1.0.0...v1.1.0" in ran.out
