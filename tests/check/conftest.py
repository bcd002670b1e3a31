import http.server
import json
import shlex
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from repro.check.sandbox import landlock
from repro.launch.inside.job import Named
from repro.launch.launcher import Launcher

SCRIPTS = Path(__file__).with_name("scripts")
BIN = Path(sys.executable).parent


@pytest.fixture
def scripts():
    return SCRIPTS


@pytest.fixture
def forked():
    """The cheapest launcher."""
    return [sys.executable, str(SCRIPTS / "fork.py")]


@pytest.fixture(params=["overlay", "landlock"])
def level(request, monkeypatch):
    """Runs a test at each level of the sandbox."""
    if request.param == "overlay" and subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this system allows no mount namespace")
    if request.param == "landlock" and not landlock.version():
        pytest.skip("this kernel has no Landlock")
    monkeypatch.setenv("DDP_REPRO_SANDBOX", "1" if request.param == "overlay" else "0")
    return request.param


@pytest.fixture
def server():
    """A mock of a tracker or a bucket, on loopback. It lists the ``requests`` that it gets, and any ``callers``."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def setup(self):
            mock.callers.append(self.client_address)
            super().setup()

        def do_PUT(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            mock.requests.append(self.path)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.requests, mock.callers, mock.host = [], [], f"127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        yield mock
        mock.shutdown()


@pytest.fixture
def port():
    """Nothing listens on it, and nobody else is given it during the test. scripts/fork.py says how."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield str(reserved.getsockname()[1])


@pytest.fixture
def torchrun(port):
    return [str(BIN / "torchrun"), "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port]


@pytest.fixture
def work(tmp_path):
    """The user's folder."""
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def ddp_repro(work):
    def run(*arguments, **options):
        command = [str(BIN / "ddp-repro"), *map(str, arguments)]
        return subprocess.run(command, cwd=work, capture_output=True, text=True, timeout=600, **options)

    return run


@pytest.fixture(scope="session")
def warm_launcher():
    """Not the session's usual one, in which other tests load Lightning before the probes could see it."""
    with Launcher("gloo") as launcher:
        yield launcher


@pytest.fixture
def warm_ddp_repro(warm_launcher, work):
    """Like ``ddp_repro``, for a check of a Python script. warm.py says what differs."""

    def run(*arguments):
        warm_launcher.preload(["warm"])
        words = list(map(str, arguments))
        launch = warm_launcher.run(Named("warm:main"), str(work), words, world_size=1, group=False, timeout=600)
        return subprocess.CompletedProcess(words, *launch.values(), launch.reports[0].stdout, launch.reports[0].stderr)

    return run


@pytest.fixture
def check(ddp_repro, warm_ddp_repro, forked, tmp_path, request):
    """Runs the command. The result has the JSON's fields, ``status``, ``text``, ``bugs`` and ``line``."""
    cold = request.config.getoption("--cold") or request.node.get_closest_marker("cold")

    def run(*command, options=(), name="check"):
        path = tmp_path / "check.json"
        start = warm_ddp_repro if list(command[:2]) == forked and not cold else ddp_repro
        done = start(name, "--json", path, *options, "--", *command)
        assert path.exists(), done.stdout + done.stderr
        result = SimpleNamespace(**json.loads(path.read_text()), status=done.returncode, text=done.stdout)
        path.unlink()
        result.bugs = [finding["bug"] for finding in result.findings]
        result.warned, result.progress = [warning["bug"] for warning in result.warnings], done.stderr
        file, _, number = ((result.findings or result.warnings or [{}])[0].get("location") or "").rpartition(":")
        result.line = Path(file).read_text().splitlines()[int(number) - 1] if file else ""
        return result

    return run


@pytest.fixture
def check_resume(check, forked):
    """Of a script in scripts/resuming, given with its words as one string. So is the one that resumes it."""

    def command(line):
        script, *words = line.split()
        return [*forked, str(SCRIPTS / "resuming" / script), *words]

    def run(line, *options, then=None):
        options += ("--then", shlex.join(command(then))) if then else ()
        return check(*command(line), options=options, name="check-resume")

    return run
