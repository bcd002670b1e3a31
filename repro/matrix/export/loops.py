"""A hand-written training loop as source: that of one process, and the one that three frameworks share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ...core.cell import Cell, Optimizer, Precision, UnevenInputs
from ..training.plan import WINDOWS
from .models import recipe_of
from .source import Source, call

SCALER = 'torch.amp.GradScaler("cpu", init_scale=1024)'
LAST_MICRO_BATCH = "index % ACCUMULATE == ACCUMULATE - 1"


@dataclass(frozen=True)
class Dialect:
    """How a framework spells a loop. ``no_sync`` is a context, or ``require_sync`` a function that takes a flag."""

    forward: str = "wrapped"
    backward: str = "{loss}.backward()"
    step: tuple[str, ...] = ("optimizer.step()",)
    no_sync: str = "wrapped.no_sync()"
    require_sync: str = ""
    autocasts: bool = False


def optimizers(source: Source, cell: Cell, sharded: bool) -> str:
    """The expression for the optimizer, or for a list of them. Momentum and decay make a wrong step show."""
    recipe = recipe_of(cell)
    parameters = "net.parameters()" if len(recipe.networks) > 1 else "model.parameters()"
    options = "lr=0.05" if recipe.sparse else "lr=0.05, momentum=0.9, weight_decay=0.01"
    one = call("torch.optim.SGD", parameters, options)
    if sharded and cell.optimizer is Optimizer.ZERO:
        source.needs("from torch.distributed.optim import ZeroRedundancyOptimizer")
        one = call("ZeroRedundancyOptimizer", parameters, "torch.optim.SGD", options)
    return f"[{one} for net in nets]" if len(recipe.networks) > 1 else one


def write_networks(source: Source, cell: Cell) -> None:
    if len(recipe_of(cell).networks) > 1:
        source.write(f"nets = {', '.join(recipe_of(cell).networks)}")


def write_optimizers(source: Source, cell: Cell, sharded: bool = True) -> str:
    """Returns the arguments that hand them to a function."""
    several = len(recipe_of(cell).networks) > 1
    write_networks(source, cell)
    source.write(f"optimizer{'s' * several} = {optimizers(source, cell, sharded)}")
    return "*optimizers" if several else "optimizer"


def micro_batches(cell: Cell) -> str:
    return "STEPS * ACCUMULATE" if cell.accumulate_grad_batches > 1 else "STEPS"


@contextlib.contextmanager
def each_optimizer(source: Source, cell: Cell, step: tuple[str, ...]) -> Iterator[None]:
    recipe = recipe_of(cell)
    with source.block("for part, optimizer in enumerate(optimizers)", len(recipe.networks) > 1):
        if recipe.toggles:
            source.write("nets[1 - part].requires_grad_(False)")
        source.write("optimizer.zero_grad()")
        yield
        source.write(*step)
        if recipe.toggles:
            source.write("model.requires_grad_(True)")


def each_micro_batch(source: Source, cell: Cell) -> contextlib.AbstractContextManager[None]:
    window = "for index in range(step * ACCUMULATE, (step + 1) * ACCUMULATE)"
    return source.block(window, cell.accumulate_grad_batches > 1)


def loss(cell: Cell, model: str, number: str, on_ranks: bool = True) -> str:
    """That of the micro-batch ``number``. In a resume, ranks take a loader's ``sample``, and one process follows."""
    recipe, inputs = recipe_of(cell), f"*batch({number}, rank)"
    if cell.resumes:
        inputs = "*take(sample)" if on_ranks else f"*batch(orders[rank][{number}], 0)"
    return call(model, inputs, "part" * (recipe.backwards > 1)) + "[0]" * recipe.returns_more


def write_backwards(source: Source, cell: Cell, dialect: Dialect, divisor: str = "", syncs: bool = True) -> None:
    """Those of one micro-batch, whose number is ``index``, or ``step`` if there is no accumulation."""
    recipe, accumulates = recipe_of(cell), cell.accumulate_grad_batches > 1
    scaled = loss(cell, dialect.forward, "index" if accumulates else "step", syncs) + " / ACCUMULATE" * accumulates
    skips, last = syncs and cell.skips_sync, LAST_MICRO_BATCH
    if skips and dialect.require_sync:
        source.write(f"{dialect.require_sync}({last})")
    elif skips:
        source.needs("import contextlib")
    unsynced = f"with contextlib.nullcontext() if {last} else {dialect.no_sync}"
    half = "torch.bfloat16" if cell.precision is Precision.BF16 else "torch.float16"
    with source.block("for part in range(2)", recipe.backwards > len(recipe.networks)):  # noqa: SIM117
        with source.block(unsynced, skips and not dialect.require_sync):
            with source.block(f'with torch.autocast("cpu", {half})', dialect.autocasts and cell.precision != "32-true"):
                source.write(f"loss = {scaled}{divisor}")
            source.write(dialect.backward.format(loss="loss"))


def write_loop(source: Source, cell: Cell, dialect: Dialect) -> None:
    steps = f"STEPS if rank < RANKS - 1 else {WINDOWS // 2}" if cell.joins else "STEPS"
    with source.block(f"for step in range({steps})"), each_optimizer(source, cell, dialect.step):  # noqa: SIM117
        with each_micro_batch(source, cell):
            write_backwards(source, cell, dialect)


def write_one_process(source: Source, cell: Cell) -> None:
    with source.definition(f"def one_process(model{', orders' * cell.resumes})"):
        write_optimizers(source, cell, sharded=False)
        with source.block("for step in range(STEPS)"):
            if cell.joins:
                source.write(f"active = RANKS if step < {WINDOWS // 2} else RANKS - 1")
            replicas = "REPLICAS" if cell.is_a_pipeline else "RANKS"
            divisor = " / active" if cell.uneven_inputs is UnevenInputs.JOIN_ACTIVE else f" / {replicas}"
            with each_optimizer(source, cell, Dialect.step), each_micro_batch(source, cell):  # noqa: SIM117
                with source.block(f"for rank in range({'active' if cell.joins else replicas})"):
                    write_backwards(source, cell, Dialect("model", autocasts=True), divisor, syncs=False)
        source.write("return model")
