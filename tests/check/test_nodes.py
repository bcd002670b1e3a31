"""A job of two torchrun agents on loopback, each with a check and a temporary folder of its own."""

import json
import os
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from pathlib import Path

import pytest

from repro.check.nodes import Nodes
from repro.check.probes import rendezvous
from repro.core.events.nodes import NodeState
from repro.launch import connections

BIN = Path(sys.executable).parent


def agent(node, port, *script):
    where = ["--nnodes", "2", "--node-rank", str(node), "--master-addr", "127.0.0.1", "--master-port", port]
    return [str(BIN / "torchrun"), *where, "--nproc-per-node", "1", *map(str, script)]


@pytest.fixture
def on_two_nodes(port, tmp_path_factory, work):
    def run(*script, watched=(0, 1), options=(), program=(BIN / "ddp-repro",), name="check"):
        """The exit status and the JSON of each node that is watched."""
        homes, started = [tmp_path_factory.mktemp("n") for _ in range(2)], []
        for node, home in enumerate(homes):
            check = [*program, name, "--steps", "3", *options, "--json", home / "check.json", "--"]
            command = [*(check if node in watched else ()), *agent(node, port, *script)]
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


@pytest.mark.suites
def test_a_resume_is_not_checked_across_sandboxes_that_share_no_files(on_two_nodes, scripts):
    for status, result in on_two_nodes(scripts / "resuming" / "by_hand.py", name="check-resume"):
        assert (status, result["verdict"]) == (3, "inconclusive")
        assert "all ranks on one node" in result["reason"]


# Ranks talk on loopback only, so this check is made to take loopback for another machine, whose sockets it cannot see.
FAR_APART = """
import sys, repro.cli
from repro.check.sandbox import launcher
patch = "sys.modules['repro.check.sandbox.sockets'].is_local = lambda address: False; "
launcher._SUPERVISOR = launcher._SUPERVISOR.replace("supervisor.main(", patch + "supervisor.main(")
assert patch in launcher._SUPERVISOR
sys.exit(repro.cli.main(sys.argv[1:]))
"""


def test_a_job_reaches_its_ranks_on_another_node_but_no_other_server_there(on_two_nodes, scripts, server):
    program = [sys.executable, "-c", FAR_APART]
    for status, result in on_two_nodes(scripts / "uploader.py", server.host, "pass", program=program):
        assert (status, result["verdict"], result["steps"]) == (0, "match", 3), result["reason"]
        assert f"what the job does when it reaches {server.host}, which takes --network" in result["not_checked"]
    assert server.callers == []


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
        calling = pool.submit(connections.call, host, int(port), "another key", 30)
        while not calling.done():
            assert nodes.compare_notes(ALONE) == [ALONE]
    assert isinstance(calling.exception(), AuthenticationError)


def test_a_job_without_a_master_address_is_not_listened_for(head):
    assert head[1]("") == []
