"""The command line. Each command is a module here with ``configure(parser)`` and ``run(options) -> exit status``.

Only the module of the command that was asked for is imported. What follows ``--`` is ``options.command``.
Give an argument that names a file the type ``Path`` if it is read, and ``files.output_file`` if it is written.
"""

from __future__ import annotations

import argparse
import contextlib
import errno
import importlib
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .. import __version__
from ..core.errors import BadInput, CannotRun, ReproError, unknown
from . import gating, libraries
from .files import CannotWrite
from .overwriting import refuse_overwrites
from .streams import announce, discard, standard_output


@dataclass(frozen=True)
class Command:
    """``needs`` are asked for before a long run. A quick command just starts, and says what is missing if it fails."""

    summary: str
    needs: tuple[str, ...] = ()
    also_wants: tuple[str, ...] = ()


COMMANDS = {
    "matrix": Command(
        "cross DDP's features on real ranks, and prove each cell against one device", libraries.USUAL, libraries.STACK
    ),
    "hunt": Command("look for faults that the catalogue does not know", libraries.USUAL, libraries.STACK),
    "export": Command("print a cell as a standalone script"),
    "check": Command("watch the first steps of your own script", libraries.USUAL),
    "check-resume": Command("see whether your job resumes as if it had never stopped", libraries.USUAL),
    "explain": Command("name the bug behind an error or a job log"),
    "fix": Command("run your own script with fixes applied"),
    "bugs": Command("list the known bugs, or show one"),
    "run": Command("reproduce a known bug", libraries.USUAL, ("torch", "lightning")),
    "bisect": Command("find the release or commit that changed a behaviour", libraries.ENVIRONMENTS),
    "history": Command("run the known bugs across releases", libraries.ENVIRONMENTS),
    "cache": Command("list or clear the cached environments", libraries.ENVIRONMENTS),
    "compare": Command("compare two results files"),
    "merge": Command("join the results of shards"),
    "report": Command("show a results file, or write it as HTML"),
}
TAKE_A_COMMAND = ("check", "check-resume", "fix", "bisect")
# A result's kind is the name of its command, except for these. The page of `report` has the kind of the file it reads.
OTHER_KINDS = {"merge": "matrix", "report": None}
INTERRUPTED = 128 + signal.SIGINT


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ddp-repro",
        description="Reproduce, fix and bisect PyTorch DDP bugs, and prove gradients against one device.",
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.summary)
    return parser


def _run(arguments: list[str]) -> int:
    if not arguments or arguments[0].startswith("-"):
        overview = _overview()
        if not overview.parse_args(arguments).version:
            overview.print_help(sys.stderr)
            return BadInput.exit_status
        print(f"ddp-repro {__version__}")
        return 0
    name, *rest = arguments
    if name not in COMMANDS:
        raise BadInput(unknown("command", name, COMMANDS))
    command: list[str] = []
    if name in TAKE_A_COMMAND and "--" in rest:
        rest, command = rest[: rest.index("--")], rest[rest.index("--") + 1 :]
    libraries.require(COMMANDS[name].needs, COMMANDS[name].also_wants)
    module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    # No abbreviations: a new flag must never make an old command line ambiguous.
    parser = argparse.ArgumentParser(prog=f"ddp-repro {name}", description=COMMANDS[name].summary, allow_abbrev=False)
    module.configure(parser)
    options = parser.parse_args(rest, argparse.Namespace(command=command))
    refuse_overwrites(parser, options, OTHER_KINDS.get(name, name))
    return module.run(options)


@contextlib.contextmanager
def _stopped_like_ctrl_c() -> Iterator[None]:
    """A scheduler's SIGTERM or a closed terminal would otherwise skip the blocks that end jobs and keep results."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    return gating.verdict_or_abort(lambda: _status(words)) if gating.is_gate(words) else _status(words)


def _status(arguments: list[str]) -> int:
    try:
        with _stopped_like_ctrl_c(), standard_output():
            return _run(arguments)
    except ReproError as error:
        for message in _messages(error):
            announce(message)
        return error.exit_status
    except ImportError as error:
        absent = libraries.missing(libraries.USUAL)
        # Otherwise a library is there, but lacks one of its own or is too old.
        advice = libraries.how_to_get(absent) if absent else f"{error}. Run: {sys.executable} -m pip check"
        announce(f"could not run: {advice}")
        return CannotRun.exit_status
    except KeyboardInterrupt:
        announce("interrupted")
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        discard(sys.stdout)
        return 128 + signal.SIGPIPE
    except UnicodeEncodeError as error:  # such as a path from a results file, which an ASCII locale cannot open
        announce(f"could not run: {error.encoding} cannot spell {error.object[:200]!r}. Set PYTHONUTF8=1, and retry.")
        return CannotRun.exit_status
    except OSError as error:  # a full disk or a missing permission must not read as a verdict
        announce(f"could not run: {error}")
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # an output would have raised CannotWrite
            advice = (
                f"Free some space, or set TMPDIR (now {tempfile.gettempdir()}) and DDP_REPRO_CACHE to a larger disk."
            )
            announce(f"a working file did not fit. {advice}")
        return CannotRun.exit_status


def _messages(error: ReproError) -> list[str]:
    """Its own, after those of any outputs that failed before it: a command tries them all, and each names its copy."""
    messages = [str(error)]
    earlier = error.__context__
    while earlier:
        if isinstance(earlier, CannotWrite) and str(earlier) not in messages:
            messages.insert(0, str(earlier))
        earlier = earlier.__context__
    return messages
