"""One step of the HF Trainer, against the same micro-batches in a plain loop."""

import copy
import os

import numpy as np
import torch
import torch.distributed as dist
import transformers as hf
from torch.nn.functional import cross_entropy

from repro import fixes

WORDS, LENGTH, ROWS = 32, 6, 2
SIZES = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 16, "pad_token_id": 0}
SIZES.update(num_hidden_layers=1, num_attention_heads=2)
EXPERTS = {**SIZES, "num_key_value_heads": 2, "num_local_experts": 4, "router_aux_loss_coef": 0.5}
AUDIO = {**SIZES, "conv_dim": [8], "conv_stride": [4], "conv_kernel": [8], "initializer_range": 0.5, "layerdrop": 0}
AUDIO.update(num_conv_pos_embeddings=2, num_conv_pos_embedding_groups=1)
TWO_STACKS = {"vocab_size": WORDS, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 1}
for stack in ("encoder", "decoder"):
    TWO_STACKS.update({f"{stack}_layers": 1, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 16})


class Adapter(torch.nn.Module):
    """Like PEFT's wrappers, it passes on whatever it is given."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return self.model(**inputs)


def tokens():
    return torch.randint(3, WORDS, (LENGTH,))


def text():
    row = tokens()
    return {"input_ids": row, "labels": row}


def padded_text():
    row = text()
    return {**row, "labels": row["labels"].masked_fill(torch.arange(LENGTH) > torch.randint(1, LENGTH, ()), -100)}


def classified():
    return {"input_ids": tokens(), "labels": torch.randint(2, ())}


MODELS = {
    "classifier": (lambda: hf.LlamaForSequenceClassification(hf.LlamaConfig(**SIZES)), classified),
    "bert": (lambda: hf.BertForSequenceClassification(hf.BertConfig(**SIZES)), classified),
    "wrapped": (lambda: Adapter(hf.BertForSequenceClassification(hf.BertConfig(**SIZES))), classified),
    "masked": (lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES)), text),
    "causal": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)), padded_text),
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=WORDS, n_embd=16, n_layer=1, n_head=2)), text),
    "router": (lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**EXPERTS, output_router_logits=True)), text),
    "no_router": (lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**EXPERTS)), text),
    "t5": (lambda: hf.T5ForConditionalGeneration(hf.T5Config(**TWO_STACKS, num_layers=1, d_ff=16)), text),
    "bart": (lambda: hf.BartForConditionalGeneration(hf.BartConfig(**TWO_STACKS)), text),
    "whisper": (
        lambda: hf.WhisperForConditionalGeneration(hf.WhisperConfig(**TWO_STACKS, max_source_positions=4)),
        lambda: {"input_features": torch.randn(80, 8), "labels": tokens()},
    ),
    "audio": (
        lambda: hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**AUDIO)),
        lambda: {"input_values": torch.randn(240), "labels": tokens()},
    ),
}


class Stock(hf.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


class PassesOn(Stock):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


class ReadsOutputs(Stock):
    def compute_loss(self, model, inputs, num_items_in_batch=None):
        return super().compute_loss(model, inputs, True, num_items_in_batch)[1].loss


class Counts(Stock):
    def compute_loss(self, model, inputs, num_items_in_batch=None):
        return summed(model(**inputs), inputs["labels"], int(num_items_in_batch)) * dist.get_world_size()


class OwnMean(Stock):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


class SaysSo(OwnMean):
    loss_is_scaled_for_ga = False


class OwnMeanDivided(Stock):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss / 2


class MakesUp(Stock):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) * 0.25


class OwnStep(Stock):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model.train(), inputs, num_items_in_batch=num_items_in_batch)
        loss = loss / self.args.gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


def summed(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum") / num_items_in_batch


def with_loss_function(*args, **kwargs):
    return Stock(*args, **kwargs, compute_loss_func=summed)


def seed(number):
    torch.manual_seed(number)
    np.random.seed(number)


def plain_loop(model, name, rows, smoothing):
    """Each rank's micro-batches in turn, from the random state with which that rank begins."""
    batches = [hf.default_data_collator(rows[start : start + ROWS]) for start in range(0, len(rows), ROWS)]
    count, total = sum((batch["labels"][..., 1:] != -100).sum() for batch in batches), 0
    for rank in range(dist.get_world_size()):
        seed(rank)
        for batch in batches[rank :: dist.get_world_size()]:
            outputs = model(**batch)
            if name == "causal":
                total += summed(outputs, batch["labels"], count)
            elif smoothing:
                total += cross_entropy(outputs.logits, batch["labels"], label_smoothing=smoothing) / len(batches)
            else:
                total += outputs.loss / len(batches)
    total.backward()
    return total.item()


def error(
    folder, name, trainer="Stock", micro_batches=2, first_is_unlabelled=False, bugs=("trainer-loss-scale",), **settings
):
    """The larger relative error of the step's gradient and of the logged loss, or the Trainer's error."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
    seed(0)
    build, make_row = MODELS[name]
    model, rows = build(), [make_row() for _ in range(ROWS * ranks * micro_batches)]
    for row in rows[: ROWS * ranks * first_is_unlabelled]:
        row["labels"] = torch.full([LENGTH], -100)
    single, gradients = copy.deepcopy(model).train(), {}
    wanted_loss = plain_loop(single, name, rows, settings.get("label_smoothing_factor"))
    if name == "gpt2":
        model.loss_type = "ForCausalLM"  # or the Trainer counts each row's first label, which is a fault of its own

    class Watch(hf.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            seed(rank)

        def on_pre_optimizer_step(self, *args, **kwargs):
            gradients.update({key: p.grad.clone() for key, p in model.named_parameters() if p.grad is not None})

    arguments = hf.TrainingArguments(
        folder, use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=ROWS, max_steps=1, max_grad_norm=0,
        save_strategy="no", report_to="none", logging_steps=1, disable_tqdm=True, remove_unused_columns=False,
        **{"gradient_accumulation_steps": micro_batches, **settings},
    )  # fmt: skip
    try:
        with fixes.applied(*bugs):
            trainer = globals()[trainer](model, arguments, train_dataset=rows, callbacks=[Watch()])
            trainer.train()
    except RuntimeError as refusal:
        return str(refusal)
    pairs = [(gradients[key].flatten(), p.grad.flatten()) for key, p in single.named_parameters() if p.grad is not None]
    found, wanted = map(torch.cat, zip(*pairs))
    return max(
        float((found - wanted).norm() / wanted.norm()), abs(trainer.state.log_history[0]["loss"] / wanted_loss - 1)
    )
