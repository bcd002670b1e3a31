"""Python runs this at the start of each of the job's processes, because its folder is on PYTHONPATH."""

import os
import sys

# Never "repro": that may be the user's own script.
_ALIAS = "_ddp_repro"
_HERE = os.path.dirname(os.path.abspath(__file__))


def _start() -> None:
    import importlib.util

    package = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
    spec = importlib.util.spec_from_file_location(_ALIAS, os.path.join(package, "__init__.py"))
    assert spec
    assert spec.loader
    sys.modules[_ALIAS] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_ALIAS])
    importlib.import_module(_ALIAS + ".check.probes.start").start()


def _run_the_hidden_one() -> None:
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
try:
    if sys.version_info >= (3, 8):  # noqa: UP036 (a launch script may call any Python on the way)
        _start()
except Exception as error:  # Python would go on, with no fix and nothing between the script and the user's files
    sys.stderr.write("ddp-repro: cannot start in this Python: " + repr(error) + "\n")
    os._exit(3)
_run_the_hidden_one()
