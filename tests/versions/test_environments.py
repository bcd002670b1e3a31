"""``stack``: what it installs, from where, and what it leaves in the cache."""

import base64
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.tags import platform_tags

from repro.core.errors import BadInput, CannotRun
from repro.versions import cache, pythons
from repro.versions.environments import stack
from repro.versions.index import Index
from repro.versions.uv_tool import Uninstallable

MB = 10**6


def versions(python, *modules):
    code = f"for name in {modules!r}: print(__import__(name).VERSION)"
    return subprocess.check_output([python, "-c", code], text=True).split()


def built(requirements, *modules, **options):
    with stack(requirements, **options) as python:
        return versions(python, *modules)


def titles(own_cache):
    return [each.title for each in own_cache.stacks()]


@pytest.fixture
def dated(index):
    for number, date in enumerate(["2025-01-01", "2025-03-01", "2025-05-01"], 1):
        index.publish("dep", str(number), date=date)
    index.publish("toy", "1", requires=["dep"], date="2025-02-01")
    index.publish("late", "1", date="2025-04-01")
    return index


@pytest.mark.parametrize(
    ("requirements", "as_of", "dep"),
    [
        (["toy==1"], None, "1"),
        (["toy==1", "late==1"], None, "2"),
        (["toy"], None, "3"),
        (["toy==1"], "2025-03-01", "2"),
        (["toy==1", "late==1"], "2025-02-01", "1"),
        (["toy==1", "dep>=3"], None, "3"),
    ],
)
def test_what_is_not_asked_for_is_resolved_as_of_the_date(dated, requirements, as_of, dep):
    assert built(requirements, "dep", as_of=as_of) == [dep]


@pytest.fixture
def loose(dated):
    """Metadata as pip once took it. The newest dependency has some too, and must not be passed over for that."""
    dated.publish("middle", "1", requires=["dep"], date="2025-01-01")
    dated.publish("middle", "2", requires=["dep (>=1.*)"], date="2025-01-02", python=">=3.6.*")
    dated.publish("old", "1", requires=["dep (>=1.0.*)", "middle"], date="2025-02-01")


def test_an_old_release_with_loose_metadata_is_built(loose):
    assert built(["old==1"], "old", "middle", "dep") == ["1", "2", "1"]


def test_a_uv_that_was_upgraded_beyond_our_range_is_blamed_and_not_the_release(index, monkeypatch):
    index.publish("toy", "1", requires=["dep (at least 1)"])  # no uv reads this
    with pytest.raises(Uninstallable, match="invalid metadata"):
        built(["toy==1"])
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.14.0")
    with pytest.raises(CannotRun, match=r"uv 0.14.0 rejects.*pip install 'uv>=0.10,<0.14'") as raised:
        built(["toy==1"])
    assert not isinstance(raised.value, Uninstallable)


def test_a_companion_is_held_at_our_version_only_if_that_fits_the_date(dated):
    dated.publish("psutil", "0.1", date="2025-01-01")
    dated.publish("psutil", version("psutil"), date="2025-03-01")
    dated.publish("psutil", "999", date="2025-03-02")
    assert built(["late==1"], "psutil", companions=["psutil"]) == [version("psutil")]
    assert built(["toy==1"], "psutil", companions=["psutil", "late"]) == ["0.1"]
    assert built(["psutil==999"], "psutil", companions=["psutil"]) == ["999"]


def test_setuptools_is_there_as_in_a_venv_of_that_python_and_date(dated):
    old = [python.name for python in pythons.installed() if python.version.minor < 12]
    if not old:
        pytest.skip("needs an installed Python before 3.12")
    dated.publish("setuptools", "1", date="2025-01-01")
    dated.publish("setuptools", "2", date="2025-06-01")
    assert built(["toy==1"], "setuptools", python=old[0]) == ["1"]


def test_compiled_packages_get_a_python_that_was_established_by_their_date(index):
    ours, *others = pythons.installed()
    if not any(python.version < ours.version for python in others):
        pytest.skip("needs an older installed Python")
    brand_new = f"{2011 + ours.version.minor}-12-01"
    code = "import sys; VERSION = sys.version_info.minor"
    index.publish("pure", "1", code, date=brand_new)
    index.publish("compiled", "1", code, date=brand_new, tag=f"py3-none-{next(iter(platform_tags()))}")
    assert int(*built(["pure==1"], "pure")) == ours.version.minor
    assert int(*built(["compiled==1"], "compiled")) < ours.version.minor


def test_the_same_packages_share_one_environment_apart_from_ours(dated):
    with stack(["toy==1"]) as first, stack(["dep==1", "toy"], as_of="2025-06-01") as second:
        assert first == second
        assert subprocess.run([first, "-c", "import pytest"], capture_output=True).returncode == 1
    assert subprocess.run([sys.executable, "-c", "import toy"], capture_output=True).returncode == 1


def test_bytecode_is_shared_only_for_the_same_source(dated, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    with stack(["toy==1", "dep==1"]) as first, stack(["toy==1", "dep==2"]) as second:
        for package, shared in [("toy", True), ("dep", False)]:
            one, other = (next(python.parents[1].rglob(f"{package}/__pycache__/*.pyc")) for python in (first, second))
            assert one.samefile(other) == shared
        assert versions(second, "toy", "dep") == ["1", "2"]


def test_a_rebuilt_wheel_gets_a_new_environment(wheel, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "links"))
    for build in ("first", "second"):
        wheel(tmp_path / "links", "toy", "1", f"VERSION = {build!r}")
        assert built(["toy==1"], "toy") == [build]


@pytest.fixture
def file_index(wheel, tmp_path):
    def publish(name, number):
        path = wheel(tmp_path / "simple" / name, name, number)
        with open(path.with_name("index.html"), "a") as page:
            page.write(f'<a href="{path.name}">{path.name}</a>')
        return (tmp_path / "simple").as_uri()

    return publish


@pytest.mark.parametrize("setting", ["UV_INDEX_URL", "PIP_INDEX_URL", "pip.conf", "uv.toml"])
def test_the_index_is_the_one_in_either_tools_settings(file_index, monkeypatch, setting):
    url = file_index("toy", "1")
    if setting == "pip.conf":
        Path(setting).write_text(f"[global]\nindex_url = {url}\n")
        monkeypatch.setenv("PIP_CONFIG_FILE", setting)
    elif setting == "uv.toml":
        Path(setting).write_text(f'[[index]]\nurl = "{url}"\ndefault = true\n')
        monkeypatch.delenv("UV_NO_CONFIG")
        monkeypatch.setenv("UV_CONFIG_FILE", setting)
    else:
        monkeypatch.setenv(setting, url)
    assert Index().sources.indexes == (url,)
    assert built(["toy==1"], "toy", as_of="2025-01-01") == ["1"]


def test_pips_extra_index_adds_releases_without_hiding_dated_ones(dated, file_index, monkeypatch):
    for name, number in [("dep", "1"), ("dep", "3"), ("dep", "4"), ("private", "7")]:
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", file_index(name, number))
    dated.publish("toy", "2", requires=["dep", "private"], date="2025-02-01")
    assert [str(release.version) for release in Index().releases("dep")] == ["1", "2", "3", "4"]
    assert built(["toy==2"], "dep", "private") == ["1", "7"]


def test_find_links_does_not_smuggle_in_a_later_release(dated, wheel, tmp_path, monkeypatch):
    wheel(tmp_path / "links", "dep", "3+cpu")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "links"))
    assert built(["toy==1"], "dep") == ["1"]
    assert built(["dep==3"], "dep") == ["3+cpu"]


def test_a_password_in_the_index_url_is_used(dated, monkeypatch):
    dated.login = "Basic " + base64.b64encode(b"me:p@ss").decode()
    with pytest.raises(CannotRun, match="401"):
        built(["toy==1"])
    monkeypatch.setenv("UV_DEFAULT_INDEX", dated.url.replace("//", "//me:p%40ss@"))
    assert built(["toy==1"], "toy") == ["1"]


@pytest.mark.parametrize(
    ("requirements", "options", "error", "said"),
    [
        (["toy=1"], {}, BadInput, "not a requirement"),
        (["--pre"], {}, BadInput, "not a requirement"),
        (["toy @ file:///toy.whl"], {}, BadInput, "names a URL"),
        (["tyo"], {}, BadInput, "unknown package 'tyo'"),
        (["toy==2"], {}, BadInput, "no toy 2"),
        (["toy>2"], {}, BadInput, "no release satisfies toy>2"),
        (["toy"], {"as_of": "May"}, BadInput, "not a date"),
        (["toy"], {"python": "3.25"}, CannotRun, "Python 3.25 is not installed.*uv python install 3.25"),
        (["dep==1", "dep==2"], {}, CannotRun, "does not resolve.*dep==1 and dep==2"),
    ],
)
def test_what_cannot_be_built_is_refused_with_the_cause(dated, requirements, options, error, said):
    with pytest.raises(error, match=said):
        built(requirements, **options)


def test_a_failed_install_leaves_no_environment(index, own_cache, wheel, tmp_path):
    path = index.publish("toy", "1")
    shutil.copy(wheel(tmp_path, "toy", "2"), path)
    with pytest.raises(CannotRun, match="toy==1 does not"):
        built(["toy==1"])
    assert list(own_cache.root.glob("environments/*")) == []


def test_what_a_killed_build_left_is_built_again(dated):
    with stack(["toy==1"]) as python:
        (python.parents[1] / "stack.json").unlink()
        shutil.rmtree(next(python.parents[1].glob("lib/*/site-packages/toy")))
    assert built(["toy==1"], "toy") == ["1"]


def test_commands_at_once_build_an_environment_once(dated):
    said = []
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(built, ["toy==1"], "toy", progress=said.append) for _ in range(4)]
    assert [run.result() for run in runs] == [["1"]] * 4
    assert sum(line.startswith("building") for line in said) == 1


@pytest.fixture
def heavy(index, monkeypatch):
    """Releases of 2 MB. A build reserves 5 MB, so the limit has room for two."""
    for number in "1234":
        index.publish("toy", number, padding=2 * MB)
    monkeypatch.setenv("DDP_REPRO_CACHE_GB", "0.0085")


def test_the_least_recently_used_goes_and_its_space_is_really_freed(heavy, own_cache):
    for number in "12134":
        built([f"toy=={number}"])
        assert own_cache.size() <= 8.5 * MB
        if number == "3":
            assert titles(own_cache) == ["toy==1", "toy==3"]
    assert own_cache.size() < 5 * MB


def test_an_environment_in_use_is_neither_evicted_nor_cleared(heavy, own_cache, command):
    with stack(["toy==1"]) as python:
        for number in "234":
            built([f"toy=={number}"])
        assert titles(own_cache) == ["toy==1", "toy==4"]
        assert "toy==1 (in use)" in command("cache", "--clear").out
        assert titles(own_cache) == ["toy==1"]
        assert versions(python, "toy") == ["1"]


def test_a_full_disk_is_found_before_the_build_and_costs_no_environment(heavy, own_cache, monkeypatch):
    built(["toy==1"])
    usage = shutil.disk_usage(os.curdir)
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda path: usage._replace(free=MB))
    with pytest.raises(CannotRun, match=r"the disk is too full.*DDP_REPRO_CACHE"):
        built(["toy==2"])
    assert titles(own_cache) == ["toy==1"]


def test_the_cache_is_listed_and_cleared_and_other_files_stay(dated, own_cache, command):
    assert "0 environments" in command("cache", "--clear").out
    built(["toy==1"])
    mine = own_cache.root / "environments" / "mine"
    mine.mkdir()
    listed = command("cache")
    assert "toy==1 1 environment in" in listed.out
    assert [each["packages"] for each in listed.json["environments"]] == [{"dep": "1", "toy": "1"}]
    cleared = command("cache", "--clear")
    assert (cleared.status, cleared.json["environments"], cleared.json["bytes"]) == (0, [], 0)
    assert mine.is_dir()


def test_a_bad_limit_is_refused(command, monkeypatch):
    monkeypatch.setenv("DDP_REPRO_CACHE_GB", "lots")
    ran = command("cache")
    assert ran.status == 2
    assert "DDP_REPRO_CACHE_GB is 'lots'" in ran.err
