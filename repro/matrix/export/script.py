"""The whole script of a cell: its model, its training, the same in one process, and their comparison."""

from __future__ import annotations

from ...core.axes import spell
from ...core.cell import AXES, WORKLOADS, Cell, CommHook, Compile, Framework, Precision, Strategy
from ...core.errors import BadInput
from ...core.outcome import Environment
from ...core.resume_axes import EPOCHS, STEPS_AN_EPOCH
from .. import support
from ..training.plan import WINDOWS
from .frameworks import write_training
from .loops import write_one_process
from .models import recipe_of, write_model
from .source import Source

# The script runs on CPU, on a stack that we do not know. So it is refused only for what no release can do.
_ANY_STACK = Environment("9999.0", "9999.0", "9999.0", "9999.0", "9999.0", torchdata="9999.0")
# Of a weight's distance from one process, over how far it has moved. Rounding adds up over the steps, as the script
# does not start each from the ranks' weights. The faults in the catalogue are all far above these.
_BOUND, _HALF_PRECISION_BOUND = "1e-4", "5e-2"
# A script takes a second or two, and compiling several times that.
_HANG_SECONDS, _COMPILED_HANG_SECONDS = 30, 120


def script(cell: Cell) -> str:
    """Raises ``BadInput`` for a cell that cannot be written."""
    if cell.has_own_workload:
        allowed = ", ".join(WORKLOADS)
        raise BadInput(
            f"only a built-in workload can be exported, not {cell.workload}. Allowed: {allowed}, or a graph."
        )
    if reason := _why_it_cannot_run(cell):
        in_raw_torch = not support.stack_lacks(cell.changed({"framework": Framework.TORCH}), _ANY_STACK)
        advice = "Add framework=torch" if in_raw_torch and support.stack_lacks(cell, _ANY_STACK) else "Change --only"
        raise BadInput(f"this cell cannot run: {reason}. {advice}.")
    if setting := _dropped_setting(cell):
        raise BadInput(f"export cannot write {setting} for this cell. Run it with ddp-repro matrix, or change --only.")
    what = (
        "twice on CPU ranks, the second time from a save of the first"
        if cell.resumes
        else "on CPU ranks and in one process"
    )
    return _source(cell).text(f"{cell.id}\nTrains {what}. It exits 0 only if the weights agree.")


def _why_it_cannot_run(cell: Cell) -> str:
    if reason := support.stack_lacks(cell, _ANY_STACK):
        return reason
    if cell.resumes and (cell.framework, cell.workload) == (Framework.HF_TRAINER, "bert"):
        return "a script gives the Trainer the stock BERT and its rows, whose samples it cannot follow through a resume"
    return support.workload_lacks(cell, recipe_of(cell).traits, _ANY_STACK)


def _dropped_setting(cell: Cell) -> str:
    """One whose script is that of another value. So a new axis or value is refused until it is written."""
    text = _source(cell).text("")
    for name, axis in AXES.items():
        value = getattr(cell, name)
        # A graph may spell a built-in workload.
        if value == axis.default or (name == "workload" and value not in axis.values):
            continue
        for other in (cell.changed({name: each}) for each in axis.values if each != value):
            if not _why_it_cannot_run(other) and _source(other).text("") == text:
                return f"{name}={spell(value)}"
    return ""


def _source(cell: Cell) -> Source:
    source = Source()
    source.needs("import faulthandler", "import os", "import tempfile")
    source.needs("import torch", "import torch.distributed as dist", "from torch import nn")
    constants: dict[str, object] = {
        "RANKS": cell.world_size,
        "STEPS": EPOCHS * STEPS_AN_EPOCH if cell.resumes else WINDOWS,
    }
    if cell.accumulate_grad_batches > 1:
        constants["ACCUMULATE"] = cell.accumulate_grad_batches
    if cell.is_a_pipeline:
        constants["REPLICAS"] = cell.replicas
    source.write(f"{', '.join(constants)} = {', '.join(map(str, constants.values()))}")
    if cell.resumes:
        source.write(f"SAMPLES, TAKEN = list(range({STEPS_AN_EPOCH * cell.batches_a_step})), []")
    write_model(source, cell)
    write_training(source, cell)
    if cell.comm_hook is not CommHook.POWER_SGD:  # one process cannot repeat it
        write_one_process(source, cell)
    _write_main(source, cell)
    return source


def _write_one_run(source: Source, cell: Cell, weight: str) -> None:
    models = "train(Model(), rank)", "one_process(Model())", "Model()"
    if cell.is_a_pipeline:  # a rank trains only its own stages
        source.write(f"models = [nn.ModuleList(parts(model, rank).values()) for model in ({', '.join(models)})]")
        source.write("models = zip(*(model.parameters() for model in models))")
    else:
        source.write(f"models = zip({', '.join(f'{model}.parameters()' for model in models)})")
    source.write(f"errors = [({weight} - one).norm() / ((one - start).norm() + 0.01) for weight, one, start in models]")


def _write_either_run(source: Source, cell: Cell, weight: str) -> None:
    """The run that saves is compared with one process, and the one that resumes with the run that saved."""
    source.write("model = Model()")
    with source.block("if resumed"):
        source.comment("other weights and other luck, so that only a load can give it the right ones")
        source.write("torch.manual_seed(1)", "[weight.data.add_(0.1) for weight in model.parameters()]")
    source.write(
        'model = train(model, rank, f"{folder}/checkpoint", resumed)',
        f"weights = [{weight}.detach() for weight in model.parameters()]",
    )
    with source.block("if resumed"):
        source.write('samples, wanted = torch.load(f"{folder}/unbroken{rank}")')
        source.write('print(f"rank {rank}: after the save it took {samples}, and resumed {TAKEN}", flush=True)')
    with source.block("else"):
        saved = cell.resume.steps_before_the_save * cell.accumulate_grad_batches
        source.write(f'torch.save((TAKEN[{saved}:], weights), f"{{folder}}/unbroken{{rank}}")')
        if cell.comm_hook is CommHook.POWER_SGD:
            source.write("samples, wanted = TAKEN, weights  # one process cannot repeat PowerSGD")
        else:
            source.write("dist.all_gather_object(orders := [None] * RANKS, TAKEN)")
            source.write("samples, wanted = TAKEN, one_process(Model(), orders).parameters()")
    source.write(
        "models = zip(weights, wanted, Model().parameters())",
        "errors = [(weight - one).norm() / ((one - start).norm() + 0.01) for weight, one, start in models]",
    )


def _write_main(source: Source, cell: Cell) -> None:
    rounds = cell.precision is not Precision.FP32 or cell.comm_hook is CommHook.FP16_COMPRESS
    bound = _HALF_PRECISION_BOUND if rounds else _BOUND
    seconds = _HANG_SECONDS if cell.compile is Compile.NONE else _COMPILED_HANG_SECONDS
    weight = "weight"
    if cell.strategy is not Strategy.DDP:
        weight = "whole(weight)"
        with source.definition("def whole(weight)"):  # a fault can leave it gathered
            source.write('return weight.full_tensor() if hasattr(weight, "full_tensor") else weight')
    with source.definition(f"def main(rank, folder{', resumed' * cell.resumes})"):
        source.write(f"faulthandler.dump_traceback_later({seconds}, exit=True)  # a hang")
        if cell.framework is not Framework.TORCH:
            source.write("os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))")
        store = "store{resumed:d}" if cell.resumes else "store"
        source.write(f'dist.init_process_group("gloo", f"file://{{folder}}/{store}", rank=rank, world_size=RANKS)')
        (_write_either_run if cell.resumes else _write_one_run)(source, cell, weight)
        agree = f"all(error < {bound} for error in errors)" + " and TAKEN == samples" * cell.resumes
        run = "{', resumed' * resumed}" * cell.resumes
        source.write(
            f'verdict = "match" if {agree} else "mismatch"',
            f'print(f"rank {{rank}}{run}: {{verdict}}, relative error {{max(errors).item():.1e}}", flush=True)',
            "dist.barrier()",
            'os._exit(verdict != "match")',
        )
    with source.definition('if __name__ == "__main__"'):
        source.write('os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", CUDA_VISIBLE_DEVICES="")')
        with source.block("with tempfile.TemporaryDirectory() as folder"):  # noqa: SIM117
            with source.block("for resumed in (False, True)", cell.resumes):
                arguments = "(folder, resumed)" if cell.resumes else "(folder,)"
                source.write(f'torch.multiprocessing.start_processes(main, {arguments}, RANKS, start_method="fork")')
