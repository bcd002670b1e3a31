"""Runs ``ddp-repro check`` in a fork of a process that has imported torch, which spares each test those seconds.

The sandbox, the ranks, the probes and the judge are the real ones. Two steps differ: the sandbox's supervisor is
forked and not started anew, and it runs the launcher's script in its own Python where it would execute a new one. So
the probes meet a torch that is loaded already. ``pytest --cold`` runs the installed command instead.
"""

import contextlib
import gc
import os
import runpy
import sys
import tempfile
import threading
import traceback
from types import SimpleNamespace

import psutil

import repro.cli.check
from repro.check.sandbox import launcher, supervisor


def _close_files(keep=()):
    """As starting a program would."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor not in keep:
            with contextlib.suppress(OSError):
                os.close(descriptor)


def _run_and_exit(function, *arguments):
    status = 1
    try:
        function(*arguments)
        status = 0
    except SystemExit as leaving:
        status = int(leaving.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _run_script(command):
    sys.argv = list(command[1:])
    tempfile.tempdir = None
    sys.dont_write_bytecode = True
    site, *others = os.environ["PYTHONPATH"].split(os.pathsep)
    sys.path[:0] = [os.path.dirname(sys.argv[0]), *others]
    runpy.run_path(os.path.join(site, "sitecustomize.py"), run_name="sitecustomize")
    runpy.run_path(sys.argv[0], run_name="__main__")


def _execute(program, command):
    _close_files()
    # A thread has a stack of its own, so the ranks that it forks have none of the controller's frames.
    thread = threading.Thread(target=_run_and_exit, args=(_run_script, command))
    thread.start()
    thread.join()


def _fork_the_supervisor(command, *, env, stdin, stdout, stderr, pass_fds, start_new_session):
    if child := os.fork():
        return psutil.Process(child)
    gc.freeze()  # the controller's objects must not close descriptors that now mean something else
    os.setsid()
    for number, descriptor in enumerate((stdin, stdout.fileno(), stdout.fileno())):
        os.dup2(descriptor, number)
    _close_files(keep=pass_fds)
    os.environ.update(env)
    os.execvp = _execute
    _run_and_exit(supervisor.main, *command[command.index("-c") + 3 :])


def main(folder, arguments):
    os.chdir(folder)
    launcher.subprocess = SimpleNamespace(Popen=_fork_the_supervisor, STDOUT=None)
    return repro.cli.main(arguments)
