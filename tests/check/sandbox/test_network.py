"""A job reaches its own processes and nothing else, unless the user opens it. All servers are mocks on loopback."""

import contextlib
import os
import socket
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from repro.check.probes import sandbox_hooks
from repro.check.sandbox import offline
from repro.check.sandbox.access import Access, Host
from repro.check.sandbox.allowed import Allowed
from repro.check.sandbox.socket_call import Endpoint
from repro.core.errors import BadInput

OVER_TCP = ["python", "native", "child", "fast-open", "any-address"]


def listening(family, address):
    server = socket.socket(family)
    server.bind(address)
    server.listen()
    server.setblocking(False)
    return server


def all_of(take):
    taken = []
    with contextlib.suppress(BlockingIOError):
        while True:
            taken.append(take())
    return taken


@pytest.fixture
def mocks():
    """One server of each kind. The folder is short, as a socket's path must be."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as sockets:
        path, name = os.path.realpath(f"{folder}/control"), f"test-{os.getpid()}"
        addresses = ((socket.AF_INET, ("127.0.0.1", 0)), (socket.AF_UNIX, path), (socket.AF_UNIX, "\0" + name))
        servers = [sockets.enter_context(listening(*address)) for address in addresses]
        udp = sockets.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        udp.setblocking(False)
        tcp_port, udp_port = servers[0].getsockname()[1], udp.getsockname()[1]
        yield SimpleNamespace(
            arguments=[tcp_port, udp_port, path, name],
            tcp=tcp_port,
            path=path,
            name=name,
            callers=lambda: [len(all_of(lambda server=server: server.accept()[0].close())) for server in servers],
            datagrams=lambda: all_of(lambda: udp.recv(100).decode()),
        )


def reached(check, scripts, mocks, *options):
    result = check("sh", "-c", '"$@"', "sh", sys.executable, scripts / "clients.py", *mocks.arguments, options=options)
    *names, end = result.output.split()
    assert end == "done", result.text
    return names


def test_no_client_reaches_a_server_on_this_machine(level, check, scripts, mocks):
    assert reached(check, scripts, mocks) == []
    assert (mocks.callers(), mocks.datagrams()) == ([0, 0, 0], [])


def test_every_client_does_with_the_network_open(level, check, scripts, mocks):
    assert reached(check, scripts, mocks, "--network", "all") == [*OVER_TCP, "path", "abstract"]
    assert (mocks.callers(), mocks.datagrams()) == ([5, 1, 1], ["sendto", "connected", "sendmsg"])


def test_only_what_is_named_is_opened(level, check, scripts, mocks):
    assert reached(check, scripts, mocks, "--network", f"http://localhost:{mocks.tcp}/runs") == OVER_TCP[:4]
    assert reached(check, scripts, mocks, "--network", f"{mocks.path}, @{mocks.name}") == ["path", "abstract"]
    assert (mocks.callers(), mocks.datagrams()) == ([4, 1, 1], [])


def test_the_daemon_of_mps_is_reached_with_no_flag(level, check, scripts, mocks, monkeypatch):
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", os.path.dirname(mocks.path))
    assert reached(check, scripts, mocks) == ["path"]
    assert mocks.callers() == [0, 1, 0]


OWN_SERVERS = r"""
import os, socket, subprocess, sys, tempfile
os.chdir(tempfile.mkdtemp())
for family, address in ("INET", ("127.0.0.1", 0)), ("UNIX", "relative"), ("UNIX", f"\0own-{os.getpid()}"):
    server = socket.socket(getattr(socket, "AF_" + family))
    server.bind(address)
    server.listen()
    address = os.path.abspath(address) if address == "relative" else server.getsockname()
    call = f"import socket; socket.socket({int(server.family)}).connect({address!r})"
    subprocess.run([sys.executable, "-c", call], check=True)
server, client = socket.socket(type=socket.SOCK_DGRAM), socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 0))
client.sendto(b"all", server.getsockname())
server.sendto(*server.recvfrom(9))
kept = socket.create_server(("127.0.0.1", 0))
for _ in range(1500):  # more than the supervisor may have files open
    socket.create_server(("127.0.0.1", 0)).close()
caller = socket.create_connection(kept.getsockname())
accepted, address = kept.accept()
accepted.sendto(b"an address that TCP ignores", address)
sys.exit(client.recv(9).decode() + " reached")
"""


def test_a_job_reaches_its_own_servers(level, check):
    result = check("sh", "-c", '"$@"', "sh", sys.executable, "-c", OWN_SERVERS)
    assert (result.output, "refused" in result.progress) == ("all reached", False)


def test_an_upload_ends_the_job_as_inconclusive_and_the_advice_works(level, check, forked, scripts, server):
    result = check(*forked, scripts / "uploader.py", server.host, options=["--steps", "5"])
    assert (result.status, result.verdict, result.failures, server.callers) == (3, "inconclusive", [], [])
    assert [gap["id"] for gap in result.gaps] == ["connection-refused"]
    assert f"--network {server.host}" in result.reason
    result = check(*forked, scripts / "uploader.py", server.host, options=["--steps", "5", "--network", server.host])
    assert (result.verdict, server.requests) == ("match", ["/latest.pt"] * 2)


@pytest.mark.parametrize(
    ("statement", "verdict"),
    [("pass", "match"), ("1 / 0", "crash"), ("import threading; threading.Event().wait()", "inconclusive")],
)
def test_a_job_that_shrugs_off_a_refusal_is_judged_by_what_it_does_next(
    statement, verdict, check, forked, scripts, server
):
    options = ["--steps", "7", *["--timeout", "10"] * (verdict == "inconclusive")]
    result = check(*forked, scripts / "uploader.py", server.host, statement, options=options)
    assert (result.verdict, server.callers) == (verdict, []), result.text
    assert any(server.host in line and "--network" in line for line in result.not_checked)


def test_a_server_that_is_down_is_the_scripts_own_crash(check, forked, scripts, port):
    assert check(*forked, scripts / "uploader.py", f"127.0.0.1:{port}").verdict == "crash"


def test_a_host_is_known_by_the_addresses_that_the_job_was_given(tmp_path, monkeypatch):
    """Nothing is sent: this only asks the rules about addresses that are reserved for examples."""
    monkeypatch.setattr("repro.check.sandbox.allowed._resolve", lambda name: set())
    allowed = Allowed(str(tmp_path), Access.of(["Data.example."], False))
    sandbox_hooks._tell_lookup(str(tmp_path), "data.example", ["192.0.2.1"])
    sandbox_hooks._tell_lookup(str(tmp_path), "tracker.example", ["192.0.2.2"])
    sandbox_hooks._tell_lookup(str(tmp_path), "192.0.2.3", [], store_port=29500)
    data, tracker = Endpoint.of("::ffff:192.0.2.1", 443), Endpoint.of("192.0.2.2", 443)
    assert (allowed.is_open(data), allowed.is_open(tracker)) == (True, False)
    assert str(allowed.host_of(tracker)) == "tracker.example"
    assert [allowed.is_a_rank_elsewhere(Endpoint.of("192.0.2.3", port)) for port in (29500, 5000)] == [True, False]


@pytest.mark.parametrize(
    ("typed", "host"),
    [
        ("Data.Example.com", Host("data.example.com")),
        ("https://user:secret@data.example.com:8443/bucket?x=1", Host("data.example.com", 8443)),
        ("localhost:5000/", Host("localhost", 5000)),
        ("0:0::1", Host("::1")),
        ("[::1]:80", Host("::1", 80)),
        ("unix:///no/such.sock", Host("/no/such.sock")),
    ],
)
def test_a_host_is_read_as_users_type_it(typed, host):
    assert Access.of([typed], False) == Access((host,))
    assert Host.parse(str(host)) == host


@pytest.mark.parametrize("typed", ["", "*.example.com", "host:port", "host:70000", "10.0.0.0/8", "two words"])
def test_what_is_no_host_is_refused(typed):
    with pytest.raises(BadInput, match="is not a host"):
        Access.of([typed], False)


def test_unshielded_cannot_be_limited_to_a_host():
    with pytest.raises(BadInput, match="Leave one out"):
        Access.of(["example.com"], True)


@pytest.mark.parametrize(
    ("before", "network", "after"),
    [
        ({"WANDB_MODE": "online"}, [], {"WANDB_MODE": "offline", "HF_HUB_OFFLINE": "1"}),
        ({"WANDB_MODE": "disabled"}, [], {"WANDB_MODE": "disabled"}),
        ({}, ["huggingface.co"], {"WANDB_MODE": "offline", "HF_HUB_OFFLINE": None}),
        ({"WANDB_BASE_URL": "https://own.example"}, ["own.example"], {"WANDB_MODE": None, "HF_HUB_OFFLINE": "1"}),
        ({"WANDB_BASE_URL": "http://127.0.0.1:80"}, ["localhost"], {"WANDB_MODE": None}),
        ({"WANDB_BASE_URL": "http://127.0.0.1:80"}, ["127.0.0.1:5000"], {"WANDB_MODE": "offline"}),
        ({}, ["all"], {"WANDB_MODE": None, "HF_HUB_OFFLINE": None}),
        ({"MLFLOW_TRACKING_URI": "http://own.example"}, [], {"MLFLOW_TRACKING_URI": "file:///scratch/mlruns"}),
        ({"MLFLOW_TRACKING_URI": "sqlite:///runs.db"}, [], {"MLFLOW_TRACKING_URI": "sqlite:///runs.db"}),
    ],
)
def test_a_service_goes_offline_unless_its_host_is_opened(before, network, after):
    variables = dict(before)
    offline.switch(variables, Access.of(network, False), Path("/scratch"))
    assert {name: variables.get(name) for name in after} == after


def test_a_model_that_is_not_cached_names_the_hub(check, work, server, monkeypatch):
    pytest.importorskip("huggingface_hub")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setenv("HF_ENDPOINT", f"http://{server.host}")
    (work / "train.py").write_text("import huggingface_hub\nhuggingface_hub.hf_hub_download('no/model', 'a.json')\n")
    result = check(sys.executable, "train.py")
    assert (result.verdict, server.callers) == ("inconclusive", [])
    assert "offline mode" in result.reason
    assert f"--network {server.host}" in result.reason
