"""What a launcher reports of a rank's end. It is second-hand: the rank's own error says more, if it left one."""

from __future__ import annotations

import re

FAILED = re.compile(r"failed \(exitcode: -?\d+\) local_rank")
STOPPED = re.compile(r"Received \S+ death signal")
ROOT_CAUSE = re.compile(r"Root Cause \(first observed failure\)")
# These name the rank that ended first. The others may be about ranks that the launcher itself then stopped.
FIRST = re.compile(
    rf"{FAILED.pattern}|{STOPPED.pattern}|{ROOT_CAUSE.pattern}|ProcessExitedException|got signal: |died with <Signals"
)
SECOND_HAND = re.compile(
    rf"{FIRST.pattern}|ChildFailedError|ProcessRaisedException|SignalException|CalledProcessError|^Keyb"
    r"|exitcode\s*: -|Signal \d+ \(SIG"
)
_SIGNAL = re.compile(r"(?:exitcode\s*: -|got signal: |Received )(\d+)|(?:with signal |Signals\.|\d \()(SIG[A-Z]+)")
_RANK = re.compile(r"\brank\s*: (\d{1,9})|local_rank: (\d{1,9})|process (\d{1,9}) terminated")
# Linux's numbers, since the log may come from another machine than this one.
_NAMES = {"1": "SIGHUP", "2": "SIGINT", "4": "SIGILL", "6": "SIGABRT", "7": "SIGBUS", "8": "SIGFPE"}
_NAMES |= {"9": "SIGKILL", "11": "SIGSEGV", "15": "SIGTERM"}
_MEANINGS = {
    "SIGHUP": "its terminal was closed.",
    "SIGINT": "it was interrupted, as by Ctrl-C. If it had hung, `py-spy dump` on each rank shows where it waits.",
    "SIGILL": "a library uses an instruction that this processor lacks.",
    "SIGABRT": "native code gave up, as NCCL's watchdog does after a timeout. Its reason is earlier in the rank's log.",
    "SIGBUS": "mapped memory was not there. In a container /dev/shm is often too small: raise --shm-size.",
    "SIGFPE": "native code divided an integer by zero. PYTHONFAULTHANDLER=1 shows the line.",
    "SIGKILL": "it was killed from outside, with no chance to print an error.",
    "SIGSEGV": "native code used a bad address. PYTHONFAULTHANDLER=1 shows the line; check that each compiled "
    "extension was built for this torch.",
    "SIGTERM": "it was told to stop: by a scheduler's time limit or preemption, or because another node failed.",
}


def signal(report: str) -> str:
    found = _SIGNAL.search(report)
    return (found[2] or _NAMES.get(found[1], f"signal {found[1]}")) if found else ""


def rank(report: str) -> int | None:
    found = _RANK.search(report)
    return int(found[1] or found[2] or found[3]) if found else None


def meaning(report: str) -> str:
    if name := signal(report):
        return f"{name}: {_MEANINGS.get(name, 'the process was ended by it.')}"
    return (
        "The launcher only reports that a process failed. That process's own error comes before this report, or is "
        "in its own log."
    )
