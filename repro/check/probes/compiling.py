"""Watches ``torch.compile``, and has each graph with a gradient checked once.

Such a graph hides its calls from the other probes, so the script is run a second time without the compiler. That run
is started from the same random state here.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import hashlib
import os
import pickle
import random
import re
import sys
from pathlib import Path
from typing import Any, Callable

import torch
import torch.distributed as dist

from ...core.events.reference import CompileUsed, FirstLoss, GraphChecked, Proof
from ...record import private_names
from ...record.recorder import Patches
from . import flow, places, variables
from .compiled_graph import GraphComparison, uses_16_bits, weights_only_read
from .imports import after_import
from .journal import RankJournal
from .tensors import generator_states

_SWITCHES = ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE")
_COLLECTIVE = re.compile(r"c10d|collectives|distributed")
_LONGEST_OBSTACLE = 200  # it is quoted within one sentence


def _generators() -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """How to read and set each global one."""
    found: dict[str, Any] = {"python": (random.getstate, random.setstate)}
    found["torch"] = (
        lambda: torch.get_rng_state().tolist(),
        lambda state: torch.set_rng_state(torch.tensor(state, dtype=torch.uint8, device="cpu")),
    )
    numpy = sys.modules.get("numpy")
    if numpy:
        found["numpy"] = numpy.random.get_state, numpy.random.set_state
    return found


def _random_state() -> dict[str, Any]:
    return {name: read() for name, (read, _) in _generators().items()}


def _communicates(graph: Any) -> bool:
    for part in graph.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            if _COLLECTIVE.search(f"{getattr(node.target, '__module__', '')} {node.target}"):
                return True
    return False


def _takes_a_gradient(graph: Any, inputs: Any) -> bool:
    return any(getattr(value, "requires_grad", False) for value in [*inputs, *graph.parameters()])


def _take_marks_off() -> None:
    """The compiler is about to trace, and would trace a marked tensor's class. A second run follows what is lost."""
    for tensor in filter(flow.is_marked, gc.get_objects()):
        for origin in [value for value in vars(tensor).values() if isinstance(value, flow.Origin)]:
            flow.unmark(tensor, origin)
            if origin.live:
                flow.declining = flow.declined = True


def run_eagerly(compile: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In the place of ``torch.compile``."""
    if hasattr(getattr(torch, "compiler", None), "set_stance"):  # from torch 2.6; the script still finds _orig_mod
        torch.compiler.set_stance("force_eager")
    else:
        os.environ.update(dict.fromkeys(_SWITCHES, "1"))
    return compile(*args, **kwargs)


class Compiling:
    """``in_graph`` says that the modules which are being called are the compiler's own."""

    def __init__(self, journal: RankJournal) -> None:
        self._journal = journal
        self._location: str | None = None
        self._switched_off = ""
        self._trouble: Exception | None = ImportError("torch.compile did not import torch._dynamo.output_graph")
        self._hides = self._told = self._low_precision = self._had_a_loss = self._marks_are_off = False
        self.in_graph = False

    def install(self, patches: Patches) -> None:
        if hasattr(torch, "compile"):
            patches.around(torch, "compile", run_eagerly if os.environ.get(variables.UNCOMPILED) else self._compile)
            after_import("torch._dynamo.output_graph", functools.partial(self._compiler_imported, patches))
            for home in (dist, dist.distributed_c10d):
                patches.around(home, "init_process_group", self._join)

    def backward_begins(self) -> None:
        if not self._had_a_loss:
            self._had_a_loss = True
            states = [_random_state(), generator_states()]
            self._journal.write(FirstLoss(hashlib.sha256(pickle.dumps(states)).hexdigest(), self._low_precision))
        if not self._told and (self._hides or self._switched_off or flow.declined):
            self._told = True
            self._journal.write(CompileUsed(self._location, self._switched_off))

    def _join(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        name, compiled_run = f"rank{dist.get_rank()}.random", os.environ.get(variables.UNCOMPILED)
        with contextlib.suppress(OSError):  # then the two runs differ from the start, and are not compared
            if compiled_run:
                states = pickle.loads(Path(compiled_run, name).read_bytes())
                for kind, (_, restore) in _generators().items():
                    if kind in states:
                        restore(states[kind])
            else:
                (self._journal.folder / name).write_bytes(pickle.dumps(_random_state()))
        return result

    def _compile(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("disable"):
            return original(*args, **kwargs)
        self._location = places.here() or self._location
        # A library's own function may never run.
        if not args or isinstance(args[0], torch.nn.Module) or places.called_by_user(2):
            self._switched_off = next((name for name in _SWITCHES if os.environ.get(name) == "1"), "")
        compiled = original(*args, **kwargs)
        # Without a model it only returns a decorator, which comes here again. It has imported nothing so far.
        if self._trouble and (args or "model" in kwargs):
            flow.declining = True
            self._journal.missed("a compiled graph", self._trouble)
        # Without it the compiler traces our own code, which ``interception`` otherwise hides from it.
        private_names.read(private_names.read(torch._C, "_dynamo"), "eval_frame")
        return compiled

    def _compiler_imported(self, patches: Patches) -> None:
        """Every optimizer imports the compiler, so a failure here is a gap only once the script compiles."""
        try:
            self._watch_backends(patches)
            self._trouble = None
        except Exception as error:
            self._trouble = error

    def _watch_backends(self, patches: Patches) -> None:
        # The one place through which every graph reaches its backend, from torch 2.0.
        owner = sys.modules["torch._dynamo.output_graph"].OutputGraph
        original, build = owner.call_user_compiler, owner.__init__

        def begin_tracing(*args: Any, **kwargs: Any) -> None:
            if not self._marks_are_off:
                self._marks_are_off = flow.declining  # no more are made from then on
                _take_marks_off()
            build(*args, **kwargs)

        def call_user_compiler(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
            plain, shared = None, set()
            with self._journal.watching("a compiled graph"):
                plain = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))  # a backend may rewrite its graph
                self._low_precision |= uses_16_bits(plain)
                shared = weights_only_read(graph)
            self._journal.advance()
            compiled = original(output, graph, *args, **kwargs)
            return self._watched(plain, compiled, shared) if plain else compiled

        patches.replace(owner, "call_user_compiler", call_user_compiler)
        patches.replace(owner, "__init__", begin_tracing)

    def _watched(self, graph: Any, compiled: Callable[..., Any], shared: set[int]) -> Callable[..., Any]:
        unchecked = [graph]

        def run(*inputs: Any) -> Any:
            was_in_graph, self.in_graph = self.in_graph, True
            try:
                # Libraries compile helpers of their own, and a graph without a gradient hides nothing.
                if unchecked and torch.is_grad_enabled() and _takes_a_gradient(graph, inputs):
                    self._hides = flow.declining = True
                    if self._journal.active:
                        self._check(unchecked.pop(), compiled, inputs, shared)
                return compiled(*inputs)
            finally:
                self.in_graph = was_in_graph

        return run

    def _check(self, graph: Any, compiled: Callable[..., Any], inputs: Any, shared: set[int]) -> None:
        location = self._location or places.here()
        checked: GraphChecked | None = GraphChecked(location, Proof.NOTHING, obstacle="it calls a collective")
        if not _communicates(graph):
            try:
                checked = GraphComparison(graph, compiled, inputs, shared, location).check()
            except Exception as error:  # running out of memory too
                obstacle = " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_OBSTACLE]
                checked = GraphChecked(location, Proof.NOTHING, obstacle=obstacle)
        if checked:
            self._journal.write(checked)
        self._journal.advance()
