"""``bisect --repo``, on toy repositories."""

import subprocess

import pytest

TEST = ("--", "python", "-c", "import toy; toy.work()")
# All of one length, so that only a file's date could tell stale bytecode from fresh.
CODE = {"g": "def work(): 1/1\n", "b": "def work(): 1/0\n", "i": "def work(:: 1/1\n"}

pytestmark = pytest.mark.launches


class Checkout:
    def __init__(self, folder):
        self.folder, self.count = folder, 0
        folder.mkdir()
        self.git("init", "-b", "main")

    def git(self, *arguments):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
        return subprocess.run(command, cwd=self.folder, check=True, capture_output=True, text=True).stdout.strip()

    def commit(self, code=None, file="toy/__init__.py"):
        self.count += 1
        path = self.folder / (file if code else f"note{self.count}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(CODE.get(code, code or ""))
        self.git("add", "-A")
        self.git("commit", "--allow-empty", "-m", f"change {self.count}")
        return self.git("rev-parse", "HEAD")

    def merge(self, branch):
        self.git("checkout", "main")
        self.git("merge", "--no-ff", "--no-edit", branch)
        return self.git("rev-parse", "HEAD")

    def snapshot(self):
        return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in self.folder.rglob("*") if file.is_file()}


@pytest.fixture
def repo(tmp_path):
    return Checkout(tmp_path / "my repo")


@pytest.fixture
def search(command, repo):
    def run(good, bad, *options, test=TEST):
        ends = ("--good", good, "--bad", bad)
        return command("bisect", "toy", "--repo", repo.folder, *ends, "--confirm", 1, *options, *test)

    return run


def ends(ran):
    assert ran.json, ran.err
    return ran.json["conclusion"], ran.json["good"], ran.json["bad"]


def test_a_commit_that_does_not_import_is_not_blamed_and_the_checkout_is_untouched(repo, search, monkeypatch):
    commits = list(map(repo.commit, "ggigbb"))
    (repo.folder / "toy/__init__.py").write_text("staged = True\n")
    repo.git("add", "-A")
    (repo.folder / "toy/__init__.py").write_text(CODE["g"])
    before = repo.snapshot()
    monkeypatch.chdir(repo.folder)  # where `import toy` would find the working tree
    monkeypatch.setenv("GIT_DIR", str(repo.folder / ".git"))
    ran = search("HEAD~5", "main")
    assert ends(ran) == ("boundary", commits[3], commits[4])
    assert [trial["version"] for trial in ran.json["tried"] if trial["result"] == "skipped"] == [commits[2]]
    assert "change 5" in ran.out
    assert f"toy {commits[4][:12]} broke it" in ran.out
    assert commits[4] not in ran.out + ran.err
    assert repo.snapshot() == before


def test_a_skip_beside_the_fix_gives_a_range(repo, search):
    commits = [repo.commit(code, "src/toy/__init__.py") for code in "big"]
    ran = search(commits[2], commits[0])
    assert (*ends(ran), ran.json["between"]) == ("range", commits[2], commits[0], [commits[1]])
    assert "it was fixed after" in ran.out


def test_it_follows_a_merge_to_a_branch_that_forked_before_the_good_end(repo, search):
    fork, good = repo.commit("g"), repo.commit()
    repo.git("checkout", "-b", "side", fork)
    side = [repo.commit(), repo.commit("b"), repo.commit()]
    repo.merge("side")
    assert ends(search(good, repo.commit())) == ("boundary", side[0], side[1])


def test_a_merge_of_two_good_branches_is_itself_to_blame(repo, search):
    fork = repo.commit("import os\ndef work(): assert len(os.listdir(__path__[0] + '/parts')) < 3\n")
    fork, ours = repo.commit("#", "toy/parts/a"), repo.commit("#", "toy/parts/b")
    repo.git("checkout", "-b", "side", fork)
    repo.commit("#", "toy/parts/c")
    merge = repo.merge("side")
    assert ends(search(fork, merge)) == ("boundary", ours, merge)


def test_a_merge_is_not_blamed_for_a_branch_that_cannot_be_tested(repo, search):
    good = repo.commit("g")
    ours = repo.commit()
    repo.git("checkout", "-b", "side", good)
    side = [repo.commit("b"), repo.commit("i")]
    repo.git("checkout", "main")
    repo.git("merge", "--no-commit", "side")
    merge = repo.commit("b")
    ran = search(good, merge)
    assert (*ends(ran), ran.json["between"]) == ("range", ours, merge, side)


def test_ends_on_two_branches_are_searched_from_their_fork(repo, search):
    fork, bad = repo.commit("b"), repo.commit()
    repo.git("checkout", "-b", "release", fork)
    fix, good = repo.commit("g"), repo.commit()
    ran = search(good, bad)
    assert (*ends(ran), "fixed it" in ran.out) == ("boundary", fix, fork, True)


def test_each_commit_is_built_and_one_that_does_not_build_is_skipped(repo, search):
    repo.commit("from .made import work\n")
    commits = [repo.commit(code, "source.txt") for code in "ggigb"]
    assert "needs --build" in search(commits[0], commits[-1]).err
    ran = search(commits[0], commits[-1], "--build", "python source.txt && cp source.txt toy/made.py")
    assert ends(ran) == ("boundary", commits[3], commits[4])
    assert "does not build: SyntaxError" in ran.err


def test_bad_input_is_named(repo, search, command, tmp_path):
    first, second = repo.commit("g", "other/__init__.py"), repo.commit()
    assert "--good v9 is no commit" in search("v9", second).err
    assert "has no package toy" in search(first, second).err
    ran = command("bisect", "toy", "--repo", tmp_path / "absent", "--good", "a", "--bad", "b", *TEST)
    assert (ran.status, "is not a git repository" in ran.err) == (2, True)
