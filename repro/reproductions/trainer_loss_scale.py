"""The HF Trainer makes a stock BERT classifier's gradients four times too large, on two ranks with accumulation 2.

It takes the **kwargs of the model's forward to mean that the loss is divided by num_items_in_batch.
Run: python trainer_loss_scale.py [VARIANT]. It starts its own ranks, and needs no GPU.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import traceback
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import SequentialSampler
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

WORLD_SIZE = 2
NEEDS = ("torch>=2.2", "transformers>=5", "accelerate")
VARIANTS = {
    "report": {
        "expect": "mismatch",
        "why": "The mean is multiplied by 2 processes, and not divided by 2 micro-batches.",
    },
    "no-accumulation": {"expect": "mismatch", "why": "The factor of the processes remains."},
    "no-loss-kwargs": {"expect": "match", "why": "With accepts_loss_kwargs = False, the Trainer takes it for a mean."},
}
STEPS, ROWS_A_STEP = 3, 16


def build(rank: int | None) -> Any:
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 64,
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 64,
    }
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return BertForSequenceClassification(BertConfig(**sizes, **no_dropout, initializer_range=0.2))


def data() -> tuple[Any, Any]:
    seeded, rows = torch.Generator().manual_seed(1), STEPS * ROWS_A_STEP
    return torch.randint(1, 64, (rows, 12), generator=seeded), torch.randint(2, (rows,), generator=seeded)


class InOrder(Trainer):
    def _get_train_sampler(self, *dataset: Any) -> Any:
        return SequentialSampler(self.train_dataset)


def train(model: Any, variant: str, rank: int, device: Any) -> None:
    accumulate = 1 if variant == "no-accumulation" else 2
    if variant == "no-loss-kwargs":
        model.accepts_loss_kwargs = False
    # These tell accelerate that the ranks exist.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(WORLD_SIZE), MASTER_ADDR="127.0.0.1")
    # Otherwise it gives DDP the local rank as its GPU, which ranks that share one GPU do not have.
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=torch.device(device).type == "cpu",
            ddp_backend=dist.get_backend(),
            per_device_train_batch_size=ROWS_A_STEP // WORLD_SIZE // accumulate,
            gradient_accumulation_steps=accumulate,
            num_train_epochs=1,
            lr_scheduler_type="constant",
            max_grad_norm=0.0,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = [{"input_ids": tokens, "labels": label} for tokens, label in zip(*data())]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        InOrder(model, arguments, train_dataset=rows, optimizers=(optimizer, None)).train()


def reference(model: Any, variant: str, device: Any) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for tokens, labels in zip(*(column.to(device).chunk(STEPS) for column in data())):
        optimizer.zero_grad()
        model(tokens, labels=labels).loss.backward()
        optimizer.step()


def worker(rank: int, variant: str, store: str) -> None:
    on_gpus = torch.cuda.device_count() >= WORLD_SIZE
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo", f"file://{store}", rank=rank, world_size=WORLD_SIZE)
    model, single = build(rank).to(device), build(None).to(device)
    try:
        train(model, variant, rank, device)
    except Exception:
        traceback.print_exc()  # spawn may report only a peer's lost connection
        raise
    reference(single, variant, device)
    wanted = single.state_dict()
    gap = sum(float((w.cpu() - wanted[name].cpu()).abs().max()) for name, w in model.state_dict().items())
    print(f"rank {rank}: {'match' if gap < 1e-5 else 'mismatch'}, weights are {gap:.1e} from one device", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    sys.exit(0 if gap < 1e-5 else 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant", nargs="?", choices=VARIANTS, default=next(iter(VARIANTS)))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (parser.parse_args().variant, f"{folder}/store"), WORLD_SIZE)
