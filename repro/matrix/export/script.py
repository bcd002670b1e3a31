"""The whole script of a cell: its model, its training, the same in one process, and their comparison."""

from __future__ import annotations

from ...core.cell import Cell, CommHook, Compile, Framework, Precision, Strategy
from ...core.errors import BadInput
from ...core.outcome import Environment
from .. import support
from ..training.plan import WINDOWS
from .frameworks import write_training
from .loops import write_one_process
from .models import RECIPES, write_model
from .source import Source

# The script runs on CPU, on a stack that we do not know. So it is refused only for what no release can do.
_ANY_STACK = Environment("9999.0", "9999.0", "9999.0", "9999.0", "9999.0")
# Of a weight's distance from one process, over how far it has moved. Rounding adds up over the steps, as the script
# does not start each from the ranks' weights. The faults in the catalogue are all far above these.
_BOUND, _HALF_PRECISION_BOUND = "1e-4", "5e-2"
# A script takes a second or two, and compiling several times that.
_HANG_SECONDS, _COMPILED_HANG_SECONDS = 30, 120


def script(cell: Cell) -> str:
    """Raises ``BadInput`` for a cell that cannot be written."""
    _refuse_unless_supported(cell)
    source = Source()
    source.needs("import faulthandler", "import os", "import tempfile")
    source.needs("import torch", "import torch.distributed as dist", "from torch import nn")
    if cell.accumulate_grad_batches > 1:
        source.write(f"RANKS, STEPS, ACCUMULATE = {cell.world_size}, {WINDOWS}, {cell.accumulate_grad_batches}")
    else:
        source.write(f"RANKS, STEPS = {cell.world_size}, {WINDOWS}")
    write_model(source, cell)
    write_training(source, cell)
    write_one_process(source, cell)
    _write_main(source, cell)
    return source.text(f"{cell.id}\nTrains on CPU ranks and in one process. It exits 0 only if the weights agree.")


def _refuse_unless_supported(cell: Cell) -> None:
    if cell.has_own_workload:
        raise BadInput(f"only a built-in workload can be exported, not {cell.workload}. Allowed: {', '.join(RECIPES)}.")
    reason = support.stack_lacks(cell, _ANY_STACK)
    if reason := reason or support.workload_lacks(cell, RECIPES[cell.workload].traits, _ANY_STACK):
        in_raw_torch = not support.stack_lacks(cell.changed({"framework": Framework.TORCH}), _ANY_STACK)
        advice = "Add framework=torch" if in_raw_torch and support.stack_lacks(cell, _ANY_STACK) else "Change --only"
        raise BadInput(f"this cell cannot run: {reason}. {advice}.")


def _write_main(source: Source, cell: Cell) -> None:
    rounds = cell.precision is not Precision.FP32 or cell.comm_hook is CommHook.FP16_COMPRESS
    bound = _HALF_PRECISION_BOUND if rounds else _BOUND
    seconds = _HANG_SECONDS if cell.compile is Compile.NONE else _COMPILED_HANG_SECONDS
    weight = "weight"
    if cell.strategy is not Strategy.DDP:
        weight = "whole(weight)"
        with source.definition("def whole(weight)"):  # a fault can leave it gathered
            source.write('return weight.full_tensor() if hasattr(weight, "full_tensor") else weight')
    with source.definition("def main(rank, folder)"):
        source.write(f"faulthandler.dump_traceback_later({seconds}, exit=True)  # a hang")
        if cell.framework is not Framework.TORCH:
            source.write("os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))")
        source.write(
            'dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)',
            "models = zip(train(Model(), rank).parameters(), one_process(Model()).parameters(), Model().parameters())",
            f"errors = [({weight} - one).norm() / ((one - start).norm() + 0.01) for weight, one, start in models]",
            f'verdict = "match" if all(error < {bound} for error in errors) else "mismatch"',
            'print(f"rank {rank}: {verdict}, relative error {max(errors).item():.1e}", flush=True)',
            "dist.barrier()",
            'os._exit(verdict != "match")',
        )
    with source.definition('if __name__ == "__main__"'):
        source.write('os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", CUDA_VISIBLE_DEVICES="")')
        with source.block("with tempfile.TemporaryDirectory() as folder"):
            source.write('torch.multiprocessing.start_processes(main, (folder,), RANKS, start_method="fork")')
