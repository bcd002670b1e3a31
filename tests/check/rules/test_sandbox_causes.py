"""The sandbox is blamed for the end that it may have caused, and the script for any other."""

import dataclasses

import pytest
from staging import raised, run, waiting_in

from repro.check.judge import judge
from repro.check.sandbox.offline import SERVICES, Offline
from repro.core.events.process import Place, Status
from repro.core.events.sandbox import Refusals, RefusedConnection
from repro.launch.supervisor import Stop

# The connection is refused at the time 5. A rank that has advanced at 4 has got nowhere since.
REFUSED = {"refusals": Refusals(connections=(RefusedConnection("python", "bucket.example", 5.0),))}
DROPPED = {"refusals": Refusals(connections=(RefusedConnection("python", "bucket.example", 5.0, True),))}
HUB = {"offline": (Offline(SERVICES[0], "huggingface.co"),)}
WAITS = waiting_in("all_reduce")
KNOWN = "Expected to mark a variable ready only once"
MISSING = "[Errno 2] No such file or directory: 'shared.pt'"


def outside_the_ranks(message):
    return {"errors": (raised(message, 8)["error"],), "status": 1}


def caused_by(causes, end):
    return {**end, "error": dataclasses.replace(end["error"], causes=causes)}


@pytest.mark.parametrize(
    ("end", "job", "verdict"),
    [
        (raised("upload failed", 9, advanced=4), REFUSED, "inconclusive"),
        (raised("upload failed", 9, advanced=6), REFUSED, "crash"),
        (raised("upload failed", 3, advanced=2), REFUSED, "crash"),
        (caused_by("ConnectionRefusedError", raised("upload failed", 9, advanced=6)), REFUSED, "inconclusive"),
        (caused_by("ConnectionRefusedError", raised("upload failed", 9, advanced=6)), {}, "crash"),
        (raised(KNOWN, 9, advanced=4), REFUSED, "crash"),
        (raised(MISSING, 9, errno=2, advanced=6), REFUSED, "crash"),
        (raised("'NeuralNetwork' object has no attribute 'skip_connection'", 9, advanced=6), REFUSED, "crash"),
        (raised("curlCode: 7, Couldn't connect to server", 9, advanced=6), REFUSED, "inconclusive"),
        (raised("Parent directory out does not exist."), {"sandboxes": 2}, "inconclusive"),
        (raised("shapes cannot be multiplied"), {"sandboxes": 2}, "crash"),
        ({}, {"sandboxes": 2, "stop": Stop.STALLED}, "inconclusive"),
        (waiting_in("broadcast", advanced=6), {**DROPPED, "stop": Stop.STALLED}, "hang"),
        ({"status": Status(advanced=4)}, {**DROPPED, "stop": Stop.STALLED}, "inconclusive"),
        (caused_by("LocalEntryNotFoundError", raised("no model")), HUB, "inconclusive"),
        (caused_by("LocalEntryNotFoundError", raised("no model")), {}, "crash"),
        (raised(MISSING, errno=2), {"sandboxes": 2}, "inconclusive"),
        (raised(MISSING, errno=2), {}, "crash"),
        ({"status": Status(advanced=6)}, {**REFUSED, "stop": Stop.STALLED}, "inconclusive"),
        (waiting_in("broadcast", advanced=4), {**REFUSED, "stop": Stop.STALLED}, "hang"),
        ({"finished": True, "status": Status(advanced=4)}, {**REFUSED, "stop": Stop.STALLED}, "inconclusive"),
        ({"finished": True, "status": Status(advanced=6)}, {**REFUSED, "stop": Stop.STALLED}, "hang"),
        ({"died": 9.0, "status": Status(advanced=4)}, {**REFUSED, "status": 1}, "inconclusive"),
        ({"died": 9.0, "status": Status(advanced=6)}, {**REFUSED, "status": 1}, "crash"),
        ({"died": 9.0, "status": Status(advanced=6)}, {**REFUSED, **outside_the_ranks("a rank died")}, "crash"),
        (WAITS, {**REFUSED, **outside_the_ranks("Connection refused")}, "inconclusive"),
    ],
)
def test_who_is_blamed(end, job, verdict):
    judged = judge(run(ends=(end, WAITS), **job).job)
    assert judged.verdict == verdict, judged.reason
    if verdict == "inconclusive" and "sandboxes" not in job:
        assert ("--network bucket.example" if "refusals" in job else "--network huggingface.co") in judged.reason


def test_a_file_that_is_missing_before_the_first_step_may_be_a_refused_download():
    evidence = run(lambda rank: [], ends=(raised(MISSING, 9, errno=2, advanced=6), WAITS), **REFUSED)
    assert "--network bucket.example" in judge(evidence.job).reason


def test_a_hub_that_is_offline_is_named_although_another_host_was_refused():
    end = caused_by("LocalEntryNotFoundError", raised("could not connect", 9))
    assert "--network huggingface.co" in judge(run(ends=(end, WAITS), **HUB, **REFUSED).job).reason


def test_a_file_that_every_node_misses_is_the_scripts_crash():
    assert judge(run(ends=(raised(MISSING, errno=2),) * 2, sandboxes=2).job).verdict == "crash"


def test_a_rank_outside_any_collective_at_the_timeout_is_named_and_not_blamed():
    judged = judge(run(ends=(WAITS, {"place": Place(location="train.py:upload")}), stop=Stop.TIMED_OUT).job)
    assert (judged.verdict, judged.failures, [gap.id for gap in judged.gaps]) == ("inconclusive", (), ["ended-early"])
    assert "600 s: rank 1 is at train.py:upload" in judged.reason


def test_a_full_disk_is_no_crash_of_the_script():
    judged = judge(run(ends=(raised("[Errno 28] No space left on device", errno=28), WAITS)).job)
    assert (judged.verdict, "ran out of disk space" in judged.reason) == ("inconclusive", True)
