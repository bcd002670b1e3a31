"""The HF Trainer: 21 steps, 7 to an epoch, and a save every 10, so the first is inside the second epoch.

torchrun --nproc-per-node 2 with_trainer.py [WORD ...]

Sound:  resume (continues from the newest checkpoint in ./checkpoints, if there is one; otherwise starts afresh)
Faults: no-skip (ignore_data_skip, so the resumed epoch starts again from its first batch)
        by-length (group_by_length draws the epoch's order before the random state is restored)
        stream (a finite IterableDataset, whose place in a later epoch is lost)
"""

import sys
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

WORDS = sys.argv[1:]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows)


def collate(batch):
    ids = pad_sequence([row["input_ids"] for row in batch], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


torch.manual_seed(0)
# Rank 0 reads a stream for all ranks and joins their batches, so its rows must be equally long.
lengths = [12] * 56 if "stream" in WORDS else torch.randint(4, 13, (56,)).tolist()
rows = [{"input_ids": torch.randint(1, 32, (length,))} for length in lengths]
config = GPT2Config(vocab_size=32, n_positions=12, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
arguments = TrainingArguments(
    "checkpoints",
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=4,
    optim="adamw_torch",
    learning_rate=1e-2,
    warmup_steps=2,
    max_steps=21,
    save_steps=10,
    ignore_data_skip="no-skip" in WORDS,
    train_sampling_strategy="group_by_length" if "by-length" in WORDS else "random",
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(GPT2LMHeadModel(config), arguments, collate, Stream() if "stream" in WORDS else rows)
trainer.train(resume_from_checkpoint="resume" in WORDS and any(Path("checkpoints").glob("checkpoint-*")))
