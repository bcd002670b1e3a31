"""The code of the toy releases that searches run on, and how to read a search."""

import psutil

TEST = ("--", "python", "-c", "import toy; toy.work()")
GOOD = "def work(): pass"
BAD = "def work(): raise ValueError('the bug')"
OTHER = "def work(): raise KeyError('something else')"
CODE = {
    "g": GOOD,
    "b": BAD,
    "o": OTHER,
    "i": "import no_such_module",
    "t": "def work(): raise TypeError('a third thing')",
    "m": "def work(): import undeclared",
    "s": "def work(): raise SystemExit(125)",
    "h": "import time\ndef work(): time.sleep(600)",
}


def ends(ran):
    return ran.status, ran.json["conclusion"], ran.json["good"], ran.json["bad"]


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
