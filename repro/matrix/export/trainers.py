"""The body of ``train(model, rank)`` in the two trainers, which run the loop themselves."""

from __future__ import annotations

from ...core.cell import Cell, CommHook, Optimization, Precision
from ...core.resume_axes import EPOCHS, Loader, Resume
from . import loops, resumes, wrappers
from .loops import SCALER, Dialect
from .models import recipe_of
from .source import Source, call, keywords


def lightning_options(source: Source, cell: Cell, package: str) -> list[str]:
    source.needs("import lightning as L", f"from lightning.{package}.strategies import DDPStrategy")
    source.write("strategy = " + call("DDPStrategy", *keywords(cell.ddp_options())))
    options = ['accelerator="cpu"', "devices=RANKS", "strategy=strategy"]
    if cell.precision is Precision.FP16:
        source.needs(f"from lightning.{package}.plugins import MixedPrecision")
        source.write(f'fp16 = MixedPrecision("16-mixed", "cpu", {SCALER})  # the flag would give bf16 on CPU')
        return [*options, "plugins=fp16"]
    return [*options, 'precision="bf16-mixed"' * (cell.precision is Precision.BF16)]


def _manual_training_step(source: Source, cell: Cell) -> None:
    dialect = Dialect("model", "self.manual_backward({loss})", no_sync="self.trainer.model.no_sync()")
    if len(recipe_of(cell).networks) > 1:  # it trains both networks, so it takes a whole window
        source.write("optimizers = self.optimizers()")
        with loops.each_optimizer(source, cell, dialect.step), loops.each_micro_batch(source, cell):
            loops.write_backwards(source, cell, dialect)
        return
    loops.write_backwards(source, cell, dialect)
    with source.block(f"if {loops.LAST_MICRO_BATCH}", cell.accumulate_grad_batches > 1):
        source.write("self.optimizers().step()", "self.optimizers().zero_grad()")


def write_lightning(source: Source, cell: Cell) -> None:
    automatic, accumulates = cell.optimization is Optimization.AUTOMATIC, cell.accumulate_grad_batches > 1
    by_window = len(recipe_of(cell).networks) > 1 or not accumulates
    number = "step" if by_window else "index"
    loops.write_networks(source, cell)
    with source.block("class Task(L.LightningModule)"):
        with source.block("def configure_optimizers(self)"):
            source.write(f"return {loops.optimizers(source, cell, sharded=True)}")
        if cell.comm_hook is not CommHook.NONE:
            with source.definition("def on_train_start(self)"):
                wrappers.add_comm_hook(source, cell, "self.trainer.model")
        with source.definition(f"def training_step(self, {'sample' if cell.resumes else '_'}, {number})"):
            if automatic:
                source.write(f"return {loops.loss(cell, 'model', number)}")
            else:
                _manual_training_step(source, cell)
    source.write("", "task = Task()", "task.model = model", *["task.automatic_optimization = False"] * (not automatic))
    options = lightning_options(source, cell, "pytorch")
    if cell.resumes:
        saved = cell.resume.steps_before_the_save
        every = f"every_n_train_steps={saved}" * (cell.resume is not Resume.EPOCH_END)
        source.write(
            "saver = " + call("L.pytorch.callbacks.ModelCheckpoint", "path", '"{step}"', "save_top_k=-1", every)
        )
        source.write(f"options = dict(max_epochs={EPOCHS}, callbacks=[saver], logger=False, enable_progress_bar=False)")
        order = "shuffle=True" if cell.shuffle else resumes.distributed_sampler(source, cell)
        source.write(f"loader = {resumes.loader(source, cell, order)}")
        options.append("**options")
        data = f'loader, ckpt_path=f"{{path}}/step={saved}.ckpt" if resumed else None'
    else:
        options += ["max_epochs=1", "barebones=True"]
        data = f"range({'STEPS' if by_window else loops.micro_batches(cell)})"
    source.write("trainer = " + call("L.Trainer", *options))
    if automatic and accumulates:
        source.write("trainer.accumulate_grad_batches = ACCUMULATE")
    source.write(f"trainer.fit(task, {data})")


def _stock_rows(source: Source, cell: Cell) -> None:
    """The Trainer gets the stock model and its own loss, since how it scales that is part of the cell."""
    source.needs("from torch.utils.data import SequentialSampler")
    with source.block("class Task(Trainer)"), source.block("def _get_train_sampler(self, *_)"):
        source.write("return SequentialSampler(rows)")
    source.write(
        "",
        f"batches = [batch(*divmod(turn, RANKS)) for turn in range({loops.micro_batches(cell)} * RANKS)]",
        'rows = [{"input_ids": x, "labels": y} for each in batches for x, y in zip(*each)]',
    )


def _numbered_rows(source: Source, cell: Cell) -> None:
    with source.block("class Task(Trainer)"), source.block("def compute_loss(self, model, inputs, **_)"):
        source.write(f"return {loops.loss(cell, 'model', 'next(indices)')}")
    source.write(
        "",
        f'indices, rows = iter(range({loops.micro_batches(cell)})), [{{"x": 0}}] * {loops.micro_batches(cell)} * RANKS',
    )


def _sampled_rows(source: Source, cell: Cell) -> None:
    """Those of a resume. Each is the number of its sample, in the column that ``group_by_length`` measures."""
    with source.block("class Task(Trainer)"):
        with source.block("def compute_loss(self, model, inputs, **_)"):
            source.write('sample = inputs["input_ids"]', f"return {loops.loss(cell, 'model', '')}")
        if cell.loader is Loader.PLAIN and not cell.shuffle:
            source.needs("from torch.utils.data import SequentialSampler")
            with source.definition("def _get_train_sampler(self, *_)"):
                source.write("return SequentialSampler(rows)")
    rows = '[{"input_ids": [sample]} for sample in SAMPLES]'
    if cell.loader is not Loader.ITERABLE:
        source.write("", f"rows = {rows}")
        return
    with source.definition("class Stream(torch.utils.data.IterableDataset)"), source.block("def __iter__(self)"):
        source.write(f"rows, worker = {rows}, torch.utils.data.get_worker_info()")
        source.write("return iter(rows[worker.id :: worker.num_workers] if worker else rows)")
    source.write("", "rows = Stream()")


def _of_a_resume(cell: Cell) -> list[str]:
    """The Trainer's arguments."""
    at_the_end = cell.resume is Resume.EPOCH_END
    return [
        'save_strategy="epoch"' if at_the_end else f"save_steps={cell.resume.steps_before_the_save}",
        "remove_unused_columns=False",
        *[f"dataloader_num_workers={cell.workers}"] * bool(cell.workers),
        *['train_sampling_strategy="group_by_length"'] * (cell.loader is Loader.BY_LENGTH),
        *["max_steps=STEPS"] * (cell.loader is Loader.ITERABLE),
    ]


def write_hf_trainer(source: Source, cell: Cell) -> None:
    source.needs("from transformers import Trainer, TrainingArguments")
    stock = cell.workload == "bert"
    (_sampled_rows if cell.resumes else _stock_rows if stock else _numbered_rows)(source, cell)
    trained, size = ("model.bert", 4) if stock else ("model", 1)
    options = {"find_unused_parameters": False, **cell.ddp_options()}
    as_views = options.pop("gradient_as_bucket_view", False)
    folder, epochs = ("path", EPOCHS) if cell.resumes else ("folder", 1)
    with source.block("with tempfile.TemporaryDirectory() as folder", not cell.resumes):
        saving = _of_a_resume(cell) if cell.resumes else ['save_strategy="no"']
        source.write(
            "arguments = TrainingArguments(",
            f'    {folder}, use_cpu=True, ddp_backend="gloo", per_device_train_batch_size={size},'
            f" num_train_epochs={epochs},",
            f"""    lr_scheduler_type="constant", max_grad_norm=0, report_to="none", {", ".join(saving)},""",
        )
        chosen = [f"ddp_{keyword}" for keyword in keywords(options)]
        chosen += ["gradient_accumulation_steps=ACCUMULATE"] * (cell.accumulate_grad_batches > 1)
        source.write(f"    {', '.join([*chosen, *['bf16=True'] * (cell.precision is Precision.BF16)])},", ")")
        loops.write_optimizers(source, cell)
        source.write(f"trainer = Task({trained}, arguments, train_dataset=rows, optimizers=(optimizer, None))")
        if as_views:
            source.write("trainer.accelerator.ddp_handler.gradient_as_bucket_view = True")
        saved = f'f"{{path}}/checkpoint-{cell.resume.steps_before_the_save}" if resumed else None'
        source.write(f"trainer.train({saved * cell.resumes})")
