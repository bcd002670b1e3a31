"""The most telling few minutes on a real GPU, cheapest first. It needs no nox, pytest or network.

    python tests/gpu/smoke.py [--backend nccl|gloo] [--json FILE]

The file is written before and after each step, so a machine that is taken away leaves all that was learnt.
"""

import argparse
import dataclasses
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from repro.cli import libraries  # noqa: E402

if missing := libraries.missing([*libraries.USUAL, *libraries.STACK]):
    print(f"gpu_smoke: {libraries.how_to_get(missing)}", file=sys.stderr)
    sys.exit(3)

from repro import catalogue, reproductions  # noqa: E402
from repro.cli.files import output_file, write_json  # noqa: E402
from repro.cli.overwriting import refuse_overwrites  # noqa: E402
from repro.core.cell import Cell, Framework, Precision  # noqa: E402
from repro.core.errors import BadInput, CannotRun  # noqa: E402
from repro.core.outcome import Verdict  # noqa: E402
from repro.launch.launcher import Launcher  # noqa: E402
from repro.launch.preflight import preflight  # noqa: E402
from repro.matrix.prover import Prover  # noqa: E402
from repro.matrix.reproduce import reproduce  # noqa: E402

# Long enough for the ranks to reach the collective, in which one of them then waits.
HANG_SECONDS = {"nccl": 20, "gloo": 5}


def result(passed, seen, **details):
    return {"status": "passed" if passed else "failed", "seen": seen, **details}


def skipped(reason):
    return {"status": "skipped", "seen": reason}


def describe(attempt):
    return f"{attempt.verdict}: {attempt.reason}" if attempt.reason else str(attempt.verdict)


def try_the_backend(launcher):
    preflight(launcher)
    return result(True, f"room for {launcher.slots} ranks at once")


def prove(prover, cell):
    outcome = prover.prove(cell)
    if outcome.attempt.verdict is Verdict.UNSUPPORTED:
        return skipped(outcome.attempt.reason)
    seen = outcome.surprise or describe(outcome.final)
    return result(outcome.as_expected, seen, attempt=dataclasses.asdict(outcome.final))


def reproduce_the_report(launcher, bug, fix):
    (outcome,) = reproduce(bug, fix=fix, launcher=launcher, first_variant_only=True).outcomes
    if outcome.attempt.verdict is Verdict.UNSUPPORTED:
        return skipped(outcome.attempt.reason)
    seen = outcome.surprise or describe(outcome.attempt)
    return result(not outcome.surprise, seen, attempt=dataclasses.asdict(outcome.attempt))


def leave_rank_0_waiting(fate):
    import torch
    import torch.distributed as dist

    total = torch.ones(1, device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(total)
    total.item()
    if dist.get_rank() == 1 and fate == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if dist.get_rank() == 1:
        time.sleep(3600)
    dist.all_reduce(total)
    return total.item()


def lose_rank_1(launcher, fate, wanted):
    timeout = HANG_SECONDS[launcher.environment.backend]
    attempt = launcher.run(leave_rank_0_waiting, fate, timeout=timeout).failed()
    if attempt is None:
        return result(False, "both ranks returned")
    passed = (attempt.verdict, attempt.failures[0].rank) == (wanted, 1)
    return result(passed, describe(attempt), attempt=dataclasses.asdict(attempt))


def check(backend, habit, wanted):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launch = [*torchrun, f"--master-port={port}", Path(__file__).with_name("train.py"), backend, habit]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "check.json")
        command = [sys.executable, "-m", "repro", "check", "--timeout=120", "--json", path, "--", *launch]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if not path.exists():
            return result(False, done.stderr)
        document = json.loads(path.read_text())
    bugs = [finding["bug"] for finding in document["findings"]]
    passed = (document["verdict"], bugs) == wanted
    return result(passed, f"{document['verdict']}: {document['reason']}", check=document)


def steps(launcher, backend):
    """Each step's name and function."""
    call, prover = functools.partial, Prover(launcher)
    yield "preflight", call(try_the_backend, launcher)
    for framework in sorted(Framework, key=lambda framework: framework is not Framework.TORCH):
        for precision in Precision:
            cell = Cell(accumulate_grad_batches=2, framework=framework, precision=precision)
            yield cell.id, call(prove, prover, cell)
    for bug in map(catalogue.find, reproductions.available()):
        yield bug.id, call(reproduce_the_report, launcher, bug, False)
        yield f"{bug.id}, fixed", call(reproduce_the_report, launcher, bug, True)
    yield "a killed rank", call(lose_rank_1, launcher, "killed", Verdict.CRASH)
    yield "a hang", call(lose_rank_1, launcher, "asleep", Verdict.HANG)
    yield "check, faulty", call(check, backend, "bypass", ("mismatch", ["forward-bypasses-ddp"]))
    yield "check, sound", call(check, backend, "sound", ("match", []))


def attempt_step(step):
    started = time.monotonic()
    try:
        found = step()
    except CannotRun as error:
        found = result(False, str(error))
    except Exception as error:  # the later steps may still teach something
        found = result(False, repr(error), traceback=traceback.format_exc())
    return {**found, "seconds": round(time.monotonic() - started, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=HANG_SECONDS, default="nccl")
    parser.add_argument("--json", type=output_file, default="gpu-smoke.json", metavar="FILE")
    options = parser.parse_args()
    try:
        refuse_overwrites(parser, options, "smoke")
    except BadInput as error:
        parser.error(str(error))
    document = {"kind": "smoke", "complete": False, "environment": None, "steps": []}
    with Launcher(options.backend) as launcher:
        for name, step in steps(launcher, options.backend):
            record = {"name": name, "status": "running"}
            document["steps"].append(record)
            write_json(options.json, document)
            record.update(attempt_step(step))
            write_json(options.json, document)
            if name == "preflight" and record["status"] == "failed":
                print(f"gpu_smoke: {record['seen']}", file=sys.stderr)
                return CannotRun.exit_status
            document["environment"] = dataclasses.asdict(launcher.environment)
            print(f"{record['status']:8}{record['seconds']:5} s  {name}: {record['seen'][:100]!r}", flush=True)
    write_json(options.json, {**document, "complete": True})
    statuses = [record["status"] for record in document["steps"]]
    print("{backend}, {device}, torch {torch}; details are in".format(**document["environment"]), options.json)
    print(", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped")))
    return int("failed" in statuses)


if __name__ == "__main__":
    sys.exit(main())
