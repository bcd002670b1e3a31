"""Causal LM fine-tuning with a label-smoothed loss of our own."""

import os

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

world = int(os.environ.get("WORLD_SIZE", 1))
set_seed(0)
config = LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
model = LlamaForCausalLM(config)
ids = torch.randint(0, 32, (64, 12))
data = [{"input_ids": i, "labels": i} for i in ids]


class SmoothTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        out = model(input_ids=inputs["input_ids"])
        loss = F.cross_entropy(out.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten(), label_smoothing=0.1)
        return (loss, out) if return_outputs else loss


args = TrainingArguments(
    output_dir="out",
    use_cpu=True,
    ddp_backend="gloo" if world > 1 else None,
    ddp_timeout=60,
    per_device_train_batch_size=8 // world,
    gradient_accumulation_steps=2,
    num_train_epochs=1,
    optim="sgd",
    learning_rate=0.1,
    lr_scheduler_type="constant",
    max_grad_norm=0.0,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
SmoothTrainer(model=model, args=args, train_dataset=data).train()
