"""check loses no file, at each level of the sandbox, and a write that it cannot redirect is never the user's crash."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from repro.check.sandbox import landlock, scratch
from repro.launch.supervisor import alive

FILES = (
    *("last.ckpt", "best.ckpt", "model.safetensors", "scores.npy", "old/1.ckpt", "previous/kept.ckpt", "notes.txt"),
    *("table.bin", "traced.pt", "run7/old.pt", "linked.pt", "private.key", "stale.pt", "mapped.bin"),
)
DDP_REPRO = str(Path(sys.executable).with_name("ddp-repro"))
# Root may write anywhere. Without these capabilities it is held to a file's mode like anyone else.
WITHOUT_PRIVILEGE = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"] * (os.getuid() == 0)
# A process can have one interceptor only, as under some container runtimes.
TAKEN = "import os, sys; from repro.check.sandbox import seccomp as s; "
TAKEN += "os.set_inheritable(s.listen([s._returns(s._ALLOW)]), True); os.execv(sys.argv[1], sys.argv[1:])"


def at(*levels):
    return pytest.mark.parametrize("level", levels, indirect=True)


def snapshot(folder):
    found = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        found[path] = (path.is_file() and path.read_bytes(), status.st_mode, status.st_mtime_ns, status.st_nlink)
    return found


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("precious")


def names_below(process):
    names = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # a shell's helper has ended meanwhile
            names.append(child.name())
    return names


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.cold
def test_no_file_changes_although_the_script_sees_its_writes(level, check, forked, scripts, work):
    elsewhere = work.parent / "runs"
    fill(work, "train.log")
    fill(elsewhere, *FILES)
    (elsewhere / "link").symlink_to(work / "train.log")
    (elsewhere / "runs.db").touch()
    before = snapshot(work), snapshot(elsewhere)
    result = check(*forked, scripts / "writer.py", elsewhere, options=["--steps", "3"])
    assert (result.verdict, result.steps) == ("match", 3), result.text
    assert (snapshot(work), snapshot(elsewhere)) == before


SHELL = """
set -e
mkdir -p out/logs out/ckpt
mkdir -p out/logs
echo one | tee out/logs/a.log > /dev/null
echo two >> out/logs/a.log
echo lost > train.log
cp -a old out/ckpt/copy
mv old moved
rm moved/1.ckpt
ln -s out/logs latest; ln -sfn out/ckpt latest
sed -i s/precious/edited/ notes.txt
chmod 600 key; touch key; truncate -s 2 table
tar cf out/all.tar moved; rm -r many
(cd kept && echo here > new)
for turn in $(seq 50); do true & cd out; cd ..; done; test $(ls /proc/$$/fd | wc -l) -lt 20
(mkdir -p run/1 && cd run/1 && test "$(env pwd -P)" = "$PWD" && cat ../../key > copy && cd -P ../.. && cat run/1/copy)
echo $(cat out/logs/a.log train.log notes.txt table kept/new) $(stat -c %a key) $(find latest/ moved -type f | sort) *
exit 7
"""


def test_a_shell_script_does_what_it_does_without_check_but_to_copies(level, check, work, tmp_path):
    if level == "landlock" and os.uname().machine != "x86_64":
        pytest.skip("only on x86-64 can a shell enter a folder that it has made")
    fill(work, "train.log", "old/1.ckpt", "old/2.ckpt", "notes.txt", "key", "table", "kept/file")
    fill(work, *(f"many/{number}" for number in range(1200)))
    before = snapshot(work)
    unwatched = subprocess.run(["sh", "-c", SHELL], cwd=shutil.copytree(work, tmp_path / "copy"), capture_output=True)
    result = check("sh", "-c", SHELL)
    assert (unwatched.returncode, result.output) == (7, unwatched.stdout.decode().strip())
    assert "status 7" in result.reason
    assert snapshot(work) == before


SIGNALLED = """
import os, signal, subprocess
signal.signal(signal.SIGCHLD, lambda *_: None)  # as a DataLoader with workers does
sender = subprocess.Popen(f"for turn in $(seq 20000); do kill -CHLD {os.getpid()}; done", shell=True)
while sender.poll() is None:
    os.stat(".")
raise SystemExit("undisturbed")
"""


@at("landlock")
def test_a_child_that_ends_interrupts_no_file_call(level, check):
    assert check(sys.executable, "-c", SIGNALLED).output == "undisturbed"


def test_shared_memory_is_left_as_it_was(level, check):
    stem = Path("/dev/shm") / f"test-{os.getpid()}"
    script = f"""
    rm {stem}.old/last.ckpt && echo changed > {stem}.cache && cat {stem}.cache
    mkdir -p {stem}.new/deeper && echo made > {stem}.new/deeper/file && cp {stem}.new/deeper/file {stem}.file
    cat {stem}.file; exit 1
    """
    try:
        fill(stem.parent, f"{stem.name}.old/last.ckpt", f"{stem.name}.cache")
        assert check("sh", "-c", script).output.split() == ["changed", "made"]
        assert sorted(path.suffix for path in stem.parent.glob(f"{stem.name}.*")) == [".cache", ".old"]
        assert Path(f"{stem}.old/last.ckpt").read_text() == Path(f"{stem}.cache").read_text() == "precious"
    finally:
        subprocess.run(["rm", "-rf", *stem.parent.glob(f"{stem.name}.*")], check=True)


@pytest.mark.parametrize("since", ["before the job", "meanwhile"])
def test_a_job_cannot_remove_what_others_have_in_shared_memory(level, since, work):
    folder = Path("/dev/shm") / f"test-{os.getpid()}"
    if since == "before the job":
        fill(folder, "data")
    script = f"until test -e {folder}/data; do sleep 0.05; done; rm -r {folder} && echo removed; exit 1"
    checking = psutil.Popen([DDP_REPRO, "check", "--", "sh", "-c", script], cwd=work, stdout=subprocess.PIPE, text=True)
    try:
        if since == "meanwhile":
            wait_for(lambda: "sh" in names_below(checking))
            fill(folder, "data")
        said = " ".join(checking.communicate(timeout=60)[0].split())
        assert ("rm tried to delete" if level == "overlay" else "| removed") in said
        assert (folder / "data").read_text() == "precious"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def test_what_a_job_has_only_looked_for_in_shared_memory_is_not_its_own(level, work):
    segment = Path("/dev/shm") / f"test-{os.getpid()}"
    script = f"unlink {segment}; truncate -c -s 0 {segment}; until test -e {segment}; do sleep 0.05; done"
    checking = psutil.Popen([DDP_REPRO, "check", "--", "sh", "-c", script], cwd=work)
    try:
        wait_for(lambda: "sleep" in names_below(checking))
        segment.write_text("precious")
        checking.wait(60)
        assert segment.read_text() == "precious"
    finally:
        segment.unlink(missing_ok=True)


@at("landlock")
def test_a_long_temporary_folder_leaves_room_for_a_socket(level, check, tmp_path, monkeypatch):
    fill(tmp_path, "long" * 20 + "/staged")
    monkeypatch.setenv("TMPDIR", str(tmp_path / ("long" * 20)))
    listens = "import os, multiprocessing.connection as c; c.Client((kept := c.Listener()).address)"
    output = check(sys.executable, "-c", f"{listens}; exit(os.environ['TMPDIR'])").output
    assert (output.endswith(".tmp"), os.path.lexists(output)) == (True, False)


@at("landlock")
def test_the_steps_before_a_write_that_cannot_be_redirected_are_judged(level, check, forked, scripts, work):
    before = snapshot(work)
    result = check(*forked, scripts / "interrupted.py", "import os; os.system('mkfifo progress || true')")
    assert (result.verdict, result.steps, result.failures) == ("match", 3, []), result.text
    assert "mkfifo tried to make a pipe or socket at" in result.not_checked[0]
    assert "To watch further" in result.not_checked[0]
    assert snapshot(work) == before


@at("landlock")
@pytest.mark.suites
def test_a_rank_that_died_before_such_a_write_is_still_a_crash(level, check, forked, scripts):
    dies = "import os; os.kill(os.getpid(), 9)"
    result = check("sh", "-c", '"$@"; mkfifo done', "sh", *forked, scripts / "interrupted.py", dies)
    assert (result.verdict, result.failures[0]["rank"]) == ("crash", 0), result.text


@at("landlock")
def test_with_no_step_before_such_a_write_the_verdict_is_inconclusive(level, check):
    result = check("sh", "-c", "echo > run.sh; chmod +x run.sh; ./run.sh; echo went on")
    assert (result.status, result.verdict) == (3, "inconclusive")
    assert "tried to run" in result.reason


BESIDE_A_MOUNT = """
set -e
test "$(cat $0/mounted/data $0/old)" = preciousprecious
for file in $0/mounted/data $0/old $0/new "$(mktemp)" /tmp/written-by-a-test; do echo changed > $file; cat $file; done
exit 1
"""


def with_a_mount(folder, locked):
    """A mount is locked for an ordinary user: no overlay may look under it."""
    script = f'mount -t tmpfs none {folder}/mounted && printf precious > {folder}/mounted/data && "$@"'
    script += f"; cat {folder}/mounted/data"
    unprivileged = ["unshare", "--map-user=1000", "--map-group=1000"] * locked
    return ["unshare", "-rm", "sh", "-c", script, "sh", *unprivileged]


@at("overlay")
@pytest.mark.parametrize("locked", [False, True], ids=["root", "ordinary user"])
def test_a_job_writes_beside_a_mount_point_in_the_temporary_folder(level, locked, work, tmp_path):
    if locked and not landlock.version():
        pytest.skip("this kernel has no Landlock")
    data = tmp_path / "data"
    fill(data, "old", "mounted/hidden")
    before = snapshot(data)
    command = [*with_a_mount(data, locked), DDP_REPRO, "check", "--", "sh", "-c", BESIDE_A_MOUNT, data]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True)
    assert done.stdout.count("| changed") == 5, done.stdout + done.stderr
    assert done.stdout.endswith("precious")
    assert (snapshot(data), Path("/tmp/written-by-a-test").exists()) == (before, False)


@at("overlay")
def test_a_write_that_a_mount_point_is_in_the_way_of_names_it(level, work, tmp_path, monkeypatch):
    data = tmp_path / "data"
    fill(data, "mounted/hidden")
    monkeypatch.setenv("TMPDIR", str(work))
    command = [*with_a_mount(data, locked=True), DDP_REPRO, "check", "--", "touch", data / "new"]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True)
    assert f"beside the mount point {data}/mounted" in " ".join(done.stdout.split()), done.stdout + done.stderr
    assert os.listdir(data) == ["mounted"]


@at("overlay")
def test_the_job_can_start_a_container_and_is_held_in_it(level, check, work):
    fill(work, "last.ckpt")
    (work / "image").mkdir()
    before = snapshot(work)
    inside = "mount -t tmpfs none /usr/share && mount --bind . /usr/share && rm /usr/share/last.ckpt && ls"
    beside = f"touch /test-{os.getpid()} 2> /dev/null || echo held"
    result = check("unshare", "-rm", "sh", "-c", f"{inside}; {beside}; grep NoNewPrivs /proc/self/status; exit 1")
    ours = [line for line in Path("/proc/self/status").read_text().splitlines() if "NoNewPrivs" in line]
    assert result.output.split() == ["image", "held", *ours[0].split()]
    assert snapshot(work) == before


def test_an_error_that_the_script_gets_without_check_is_its_own_crash(level, work):
    fill(work, "locked/model.pt")
    (work / "locked").chmod(0o555)
    (work / "train.py").write_text("import os\nos.mkdir('new')\nopen('locked/new.pt', 'w')\n")
    command = [*WITHOUT_PRIVILEGE, DDP_REPRO, "check", "--", *WITHOUT_PRIVILEGE, sys.executable, "train.py"]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True)
    assert done.stdout.startswith("crash: "), done.stdout + done.stderr
    assert "PermissionError" in done.stdout


@pytest.mark.parametrize(
    ("level", "options", "advice", "left"),
    [
        ("landlock", [], "--unshielded", "precious"),
        ("landlock", ["--network", "all"], "--unshielded", "precious"),
        ("landlock", ["--unshielded"], "| changed", "changed\n"),
        ("overlay", [], "--network all", "precious"),
        ("overlay", ["--network", "all"], "| changed", "precious"),
    ],
    indirect=["level"],
)
def test_without_seccomp_a_job_runs_only_as_far_as_the_user_has_opened_things(level, options, advice, left, work):
    fill(work, "last.ckpt")
    job = ["sh", "-c", "echo changed > last.ckpt; cat last.ckpt; exit 1"]
    command = [sys.executable, "-c", TAKEN, DDP_REPRO, "check", *options, "--", *job]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True)
    said = " ".join((done.stdout + done.stderr).split())
    assert (done.returncode, (work / "last.ckpt").read_text()) == (3, left)
    assert advice in said
    assert ("seccomp" in said) != ("| changed" in said)


def test_a_level_that_shields_only_python_is_refused(ddp_repro, work, monkeypatch):
    monkeypatch.setenv("DDP_REPRO_SANDBOX", "python")
    done = ddp_repro("check", "--", "touch", "new")
    assert (done.returncode, os.listdir(work)) == (2, [])
    assert "--unshielded" in done.stderr


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_version_of_landlock_is_asked_for_what_it_knows(version, work, tmp_path):
    if landlock.version() < version:
        pytest.skip("this kernel's Landlock is older")
    fill(tmp_path, "last.ckpt")
    script = f"""
import os, contextlib
from repro.check.sandbox import landlock
from repro.check.sandbox.copy_on_write import CopyOnWrite
landlock.restrict([{str(work)!r}], {version})
layer = CopyOnWrite({str(work)!r})
layer.rename(layer.locate({str(tmp_path / "last.ckpt")!r}), layer.locate({str(tmp_path.parent / "moved")!r}))
print(open(layer.locate({str(tmp_path.parent / "moved")!r}).actual).read())
for harm in (lambda: os.remove('last.ckpt'), lambda: open('last.ckpt', 'a'), lambda: os.truncate('last.ckpt', 3)):
    with contextlib.suppress(PermissionError):
        harm()
        print('let through')
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    truncates = version < landlock.STOPS_TRUNCATION
    assert done.stdout.splitlines() == ["precious", *["let through"] * truncates], done.stderr


SIGNALS = """
import os, signal, subprocess, sys
ways = os.kill, os.killpg, lambda pid, number: signal.pidfd_send_signal(os.pidfd_open(pid), number)
for send in ways:
    own = subprocess.Popen(["sleep", "600"], start_new_session=True)
    send(own.pid, signal.SIGTERM)
    try:
        send(int(sys.argv[1]), signal.SIGTERM)
    except PermissionError:
        print(own.wait())
sys.exit(1)
"""


def test_a_job_ends_its_own_processes_and_no_other(level, check):
    real_run = subprocess.Popen(["sleep", "600"], start_new_session=True)
    try:
        assert check(sys.executable, "-c", SIGNALS, real_run.pid).output.split() == ["-15"] * 3
        assert real_run.poll() is None
    finally:
        real_run.kill()
        real_run.wait()


def test_nothing_goes_on_after_sigkill_and_the_next_run_tidies_up(level, ddp_repro, work, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    fill(work, "last.ckpt")
    script = "(setsid sleep 601 &); sh -c 'sleep 602; rm last.ckpt'; rm last.ckpt"
    checking = psutil.Popen([DDP_REPRO, "check", "--", "sh", "-c", script], cwd=work)
    try:
        wait_for(lambda: names_below(checking).count("sleep") == 2)
        job = checking.children(recursive=True)
        ddp_repro("check", "--", "true")
        assert len(list(tmp_path.glob("ddp-*"))) == 1  # its owner lives
    finally:
        checking.kill()
        checking.wait()
    wait_for(lambda: not any(map(alive, job)))
    assert (work / "last.ckpt").read_text() == "precious"
    (abandoned,) = tmp_path.glob("ddp-*")
    fill(tmp_path, f"ddp-results/{scratch.LOCK}")
    (tmp_path / "ddp-copy").mkdir()
    shutil.copy(abandoned / scratch.LOCK, tmp_path / "ddp-copy")
    ddp_repro("check", "--", "true")
    assert sorted(path.name for path in tmp_path.glob("ddp-*")) == ["ddp-copy", "ddp-results"]
