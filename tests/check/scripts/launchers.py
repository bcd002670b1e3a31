"""Correct training under each launcher, writing checkpoints and logs into ./out.

python launchers.py LAUNCHER
"""

import os
import socket
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

LAUNCHER = sys.argv[1]


def network():
    return nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 3))


def loader(size=44, **options):
    seeded = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.randn(size, 8, generator=seeded), torch.randint(0, 3, (size,), generator=seeded))
    return DataLoader(data, batch_size=4, **options)


def spawned(rank, port):
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    try:
        model = nn.parallel.DistributedDataParallel(network())
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(10**6):
            if "--fail" in sys.argv and (rank, step) == (1, 2):
                raise KeyError("no such sample")
            optimizer.zero_grad()
            F.cross_entropy(model(torch.randn(4, 8)), torch.randint(0, 3, (4,))).backward()
            optimizer.step()
            torch.save(model.state_dict(), "out/last.ckpt")
    finally:
        torch.distributed.destroy_process_group()


def spawn():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torch.multiprocessing.spawn(spawned, args=(port,), nprocs=2)


if LAUNCHER.startswith("ddp"):
    import lightning as L

    class Task(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch, index):
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss, sync_dist=True)
            return loss

        def validation_step(self, batch, index):
            self.log("held_out", F.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


def ddp():
    checkpoints = L.pytorch.callbacks.ModelCheckpoint("out", save_last=True, enable_version_counter=False)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=LAUNCHER,
        precision="bf16-mixed",
        max_epochs=3,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        default_root_dir="out",
        callbacks=checkpoints,
    )
    trainer.fit(Task(), loader(shuffle=True), loader(16))


ddp_spawn = ddp


def fabric():
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    model = network()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    batches = fabric.setup_dataloaders(loader(shuffle=True))
    for _ in range(2):
        for step, (x, y) in enumerate(batches):
            with fabric.no_backward_sync(model, enabled=step % 2 == 0):
                loss = F.cross_entropy(model(x), y)
                fabric.backward(loss / 2)
            fabric.all_gather(loss).mean().item()
            if step % 2:
                fabric.clip_gradients(model, optimizer, max_norm=1)
                optimizer.step()
                optimizer.zero_grad()
        fabric.save("out/last.ckpt", {"model": model})


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, batches = network(), loader(shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters())
    total = 3 * len(batches) // 2  # counted before sharding, as accelerate expects
    decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / total))
    model, optimizer, batches, decay = accelerator.prepare(model, optimizer, batches, decay)
    for _ in range(3):
        for x, y in batches:
            with accelerator.accumulate(model):
                loss = F.cross_entropy(model(x), y)
                accelerator.gather(loss.repeat(4)).mean().item()
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                decay.step()
                optimizer.zero_grad()
        accelerator.save_state("out")
    accelerator.end_training()


def trainer():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    ids = torch.randint(0, 32, (44, 12))
    labels = ids.masked_fill(torch.arange(12) >= torch.randint(3, 13, (44, 1)), -100)
    arguments = TrainingArguments(
        output_dir="out",
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        num_train_epochs=2,
        warmup_steps=2,
        logging_steps=1,
        save_steps=2,
        save_total_limit=1,
        report_to="none",
    )
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2))
    data = [{"input_ids": i, "labels": label} for i, label in zip(ids, labels)]
    Trainer(model=model, args=arguments, train_dataset=data).train()


if __name__ == "__main__":
    os.makedirs("out", exist_ok=True)
    globals()[LAUNCHER]()
