"""A job of two torchrun agents on loopback, each with a check and a temporary folder of its own."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from pathlib import Path

import pytest

from repro.check.nodes import Nodes
from repro.check.rank import rendezvous
from repro.core.events.nodes import NodeState
from repro.launch import links

BIN = Path(sys.executable).parent


def agent(node, port, *script, master="127.0.0.1"):
    where = ["--nnodes", "2", "--node-rank", str(node), "--master-addr", master, "--master-port", port]
    return [str(BIN / "torchrun"), *where, "--nproc-per-node", "1", *map(str, script)]


@pytest.fixture
def on_two_nodes(port, tmp_path_factory, work):
    def run(*script, watched=(0, 1), options=(), places=((), ()), master="127.0.0.1"):
        """The exit status and the JSON of each node that is watched. ``places`` go before each node's command."""
        homes, started = [tmp_path_factory.mktemp("n") for _ in range(2)], []
        for node, home in enumerate(homes):
            check = [BIN / "ddp-repro", "check", "--steps", "3", *options, "--json", home / "check.json", "--"]
            command = [*places[node], *(check if node in watched else ()), *agent(node, port, *script, master=master)]
            started.append(subprocess.Popen(command, cwd=work, env={**os.environ, "TMPDIR": str(home)}))
        try:
            return [(started[n].wait(300), json.loads((homes[n] / "check.json").read_text())) for n in watched]
        finally:
            for process in started:
                process.terminate()
                process.wait()

    return run


@pytest.mark.parametrize(
    ("case", "status", "bugs"),
    [pytest.param("everyday", 0, [], marks=pytest.mark.suites), ("local_clip", 1, ["shard-local-scale"])],
)
def test_every_node_gives_the_whole_jobs_verdict(case, status, bugs, on_two_nodes, scripts):
    for exit_status, result in on_two_nodes(scripts / "sharded.py", case):
        assert (exit_status, [finding["bug"] for finding in result["findings"]]) == (status, bugs), result["reason"]
        assert (result["world_size"], result["steps"]) == (2, 3)


@pytest.mark.suites
def test_a_node_that_is_not_watched_never_gets_to_train(on_two_nodes, scripts, server):
    [(status, result)] = on_two_nodes(scripts / "uploader.py", server.host, watched=[0], options=["--timeout", "40"])
    assert (status, server.callers) == (3, [])
    assert "only 1 of the 2 ranks" in result["reason"]


# In a network namespace that has nothing but loopback. Loopback answers to the whole range and lists one address,
# so a sandbox takes the others for those of other machines.
ELSEWHERE = """
import socket, subprocess, sys
subprocess.run("ip link set lo up && ip address add 192.0.2.254/24 dev lo", shell=True, check=True)
bucket = socket.create_server(("192.0.2.1", 0))
print(bucket.getsockname()[1], flush=True)
sys.stdin.read()
bucket.setblocking(False)
print(bucket.accept())
"""


def test_a_job_reaches_its_ranks_on_another_node_but_no_other_server_there(on_two_nodes, scripts):
    if not shutil.which("ip") or subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2 and a network namespace")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["unshare", "-rn", sys.executable, "-c", ELSEWHERE], text=True, **pipes) as network:
        bucket = f"192.0.2.1:{int(network.stdout.readline())}"
        inside = ["nsenter", f"--target={network.pid}", "--user", "--net", "--preserve-credentials", "unshare", "--uts"]
        # gloo listens at the address of its host's name.
        places = [[*inside, "sh", "-c", f'hostname 192.0.2.{node} && exec "$@"', "sh"] for node in (1, 2)]
        for status, result in on_two_nodes(scripts / "uploader.py", bucket, "pass", places=places, master="192.0.2.1"):
            assert (status, result["verdict"], result["steps"]) == (0, "match", 3), result["reason"]
            assert f"what the job does when it reaches {bucket}, which takes --network" in result["not_checked"]
        assert "BlockingIOError" in network.communicate()[1]  # nobody has called


@pytest.mark.suites
def test_one_check_watches_a_script_that_starts_both_agents(check, port, scripts):
    first, second = (shlex.join(agent(node, port, scripts / "sharded.py", "same_data")) for node in range(2))
    assert check("sh", "-c", f"{first} & {second}; wait").bugs == ["unsharded-data"]


@pytest.fixture
def head(tmp_path, monkeypatch):
    def invite(master):
        (tmp_path / rendezvous.REQUEST).write_text(master)
        nodes.compare_notes(ALONE)
        return (tmp_path / rendezvous.ANSWER).read_text().split()

    monkeypatch.setattr("repro.check.nodes._LOCAL_RANKS_SECONDS", -1)
    nodes = Nodes(tmp_path)
    yield nodes, invite
    nodes.close()


ALONE = NodeState((0,), 2, (), 0, False, False, False, None, 0.0, 1)


def test_a_caller_without_the_key_is_turned_away(head):
    nodes, invite = head
    host, port, _ = invite("127.0.0.1")
    assert host == "127.0.0.1"
    socket.create_connection((host, int(port))).close()
    with ThreadPoolExecutor() as pool:
        calling = pool.submit(links.call, host, int(port), "another key", 30)
        while not calling.done():
            assert nodes.compare_notes(ALONE) == [ALONE]
    assert isinstance(calling.exception(), AuthenticationError)


def test_a_job_without_a_master_address_is_not_listened_for(head):
    assert head[1]("") == []
