"""Whole searches, on real environments built from tiny wheels."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from repro.versions import pythons

TEST = ("--", "python", "-c", "import toy; toy.work()")
GOOD = "def work(): pass"
BAD = "def work(): raise ValueError('the bug')"
OTHER = "def work(): raise KeyError('something else')"
CODE = {
    "g": GOOD,
    "b": BAD,
    "o": OTHER,
    "i": "import no_such_module",
    "t": "def work(): raise TypeError('a third thing')",
    "m": "def work(): import undeclared",
    "s": "def work(): raise SystemExit(125)",
    "h": "import time\ndef work(): time.sleep(600)",
}


@pytest.fixture
def publish(index):
    """Publishes toy 1.0, 1.1, ..., a month apart, one for each letter of CODE or each piece of code."""

    def run(releases, **wheel):
        return [
            index.publish("toy", f"1.{minor}", CODE.get(code, code), date=f"2025-{minor + 1:02}-01", **wheel)
            for minor, code in enumerate(releases)
        ]

    return run


@pytest.fixture
def search(command):
    def run(good, bad, *options, test=TEST):
        return command("bisect", "toy", "--good", good, "--bad", bad, "--confirm", 1, *options, *test)

    return run


def ends(ran):
    return ran.status, ran.json["conclusion"], ran.json["good"], ran.json["bad"]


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


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_slow_release_is_not_blamed_for_a_crash(publish, search):
    publish("gghgb")
    assert ends(search("1.0", "1.4", "--timeout", 3)) == (0, "boundary", "1.3", "1.4")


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


def test_yanked_releases_and_prereleases_are_not_candidates(index, publish, search):
    publish("gb")
    index.publish("toy", "1.0.1", BAD, yanked=True)
    index.publish("toy", "1.1rc1", BAD)
    ran = search("1.0", "1.1")
    assert ends(ran) == (0, "boundary", "1.0", "1.1")
    assert "yanked, not tried 1.0.1" in ran.out


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_search_resumes(publish, search, interruption):
    log = "import os, time\ndef log(): print(VERSION, file=open('ran', 'a'), flush=True)\n"
    waits = """
def work():
    log()
    if not os.path.exists("waiting"):
        print(os.getpid(), file=open("draft", "w"), flush=True)
        os.rename("draft", "waiting")
        time.sleep(120)
"""
    good, bad = f"{log}def work(): log()", f"{log}def work(): log(); 1 / 0"
    publish([good, good, log + waits, good, bad])
    arguments = ["bisect", "toy", "--good", "1.0", "--bad", "1.4", *TEST]
    with subprocess.Popen(
        [sys.executable, "-m", "repro", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell job ignores it
    ) as first:
        while not Path("waiting").exists():
            assert first.poll() is None
            time.sleep(0.05)
        first.send_signal(interruption)
        said = first.communicate()[1]
    waiter = int(Path("waiting").read_text())
    if interruption == signal.SIGKILL:
        os.kill(waiter, signal.SIGKILL)
    else:
        assert (first.returncode, running(waiter)) == (130, False)
        assert "run the same command to resume" in said
    ran = search("1.0", "1.4")
    assert ends(ran) == (0, "boundary", "1.3", "1.4")
    assert Path("ran").read_text().split() == ["1.4", "1.0", "1.2", "1.2", "1.3", "1.3", "1.4"]


def test_a_finished_search_is_not_reused(publish, search):
    publish("gg")
    test = ("--", "python", "-c", "import toy, os; assert not os.path.exists(toy.VERSION)")
    assert search("1.0", "1.1", test=test).status == 1
    Path("1.1").touch()
    assert ends(search("1.0", "1.1", test=test)) == (0, "boundary", "1.0", "1.1")


def test_an_outage_stops_the_search_and_is_not_taken_for_a_skip(index, publish, search):
    wheels = publish("ggb")
    index.status[wheels[1].name] = 503
    ran = search("1.0", "1.2")
    assert ran.status == 3
    assert "cannot reach the package index" in ran.err
    index.status.clear()
    ran = search("1.0", "1.2")
    assert ends(ran) == (0, "boundary", "1.1", "1.2")
    assert "toy 1.0 (from before the interruption): good" in ran.err


def test_a_run_that_fills_the_disk_is_not_bad(publish, search):
    publish(["g", "def work(): open('/dev/full', 'wb', 0).write(b'x')"])
    ran = search("1.0", "1.1")
    assert ran.status == 3
    assert "the disk is full" in ran.err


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


def test_a_known_package_gets_a_link_to_its_changes(index, command):
    index.publish("accelerate", "1.0.0", BAD)
    index.publish("accelerate", "1.1.0", GOOD)
    test = ("--", "python", "-c", "import accelerate; accelerate.work()")
    ran = command("bisect", "accelerate", "--good", "1.1.0", "--bad", "1.0.0", *test)
    assert "https://github.com/huggingface/accelerate/compare/v1.0.0...v1.1.0" in ran.out
