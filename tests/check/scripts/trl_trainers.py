"""TRL's trainers on a tiny random Llama, sound or with one silent fault. Nothing is downloaded.

python trl_trainers.py sft [--zero STAGE] [--fault local_token_count | token_mean]
python trl_trainers.py dpo [--fault reference_seed]
python trl_trainers.py grpo [--fault one_seed]
"""

import argparse
import os
import random

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("trainer", choices=["sft", "dpo", "grpo"])
parser.add_argument("--zero", type=int, choices=[1, 2, 3], help="DeepSpeed's ZeRO stage, in place of DDP")
parser.add_argument("--fault", choices=["local_token_count", "token_mean", "reference_seed", "one_seed"])
options = parser.parse_args()

WORDS = [f"w{number}" for number in range(60)]
SIZES = {"vocab_size": 63, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
SETTINGS = {
    "output_dir": "out",
    "max_steps": 12,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-3,
    "bf16": False,
    "ddp_backend": "gloo",
    "use_cpu": True,
    "logging_steps": 4,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
}
random.seed(0)


def texts(shortest, longest):
    return [" ".join(random.choices(WORDS, k=random.randint(shortest, longest))) + " " for _ in range(256)]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["pad", "unk", "eos", *WORDS])}, "unk"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", unk_token="unk", eos_token="eos")


def llama(seed=0):
    torch.manual_seed(seed)
    return LlamaForCausalLM(LlamaConfig(**SIZES, pad_token_id=0, bos_token_id=None, eos_token_id=2))


def deepspeed_settings(stage):
    """What lets the Trainer run DeepSpeed on CPUs. A job on GPUs needs only the config."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from accelerate import DistributedType, PartialState

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, with nothing to compile
    # With use_cpu, accelerate silently takes DDP. Without it, and without a GPU, it takes each rank for a whole job.
    PartialState._prepare_backend = lambda *arguments: ("gloo", DistributedType.MULTI_CPU)
    # The default buckets take gigabytes, and ZeRO-3 would by default keep weights this small whole.
    zero = {"stage": stage, "reduce_bucket_size": 10000, "allgather_bucket_size": 10000}
    zero.update(stage3_param_persistence_threshold=0, stage3_prefetch_bucket_size=1000)
    from_the_trainer = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return {"use_cpu": False, "deepspeed": {"zero_optimization": zero, **dict.fromkeys(from_the_trainer, "auto")}}


def sft():
    from trl import SFTConfig, SFTTrainer

    class TokenMeanTrainer(SFTTrainer):
        """Takes the mean over each micro-batch's own tokens, and then over the micro-batches."""

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return super().compute_loss(model, inputs) / self.args.gradient_accumulation_steps

    model = llama()
    config = SFTConfig(**SETTINGS, average_tokens_across_devices=options.fault != "local_token_count")
    kind = TokenMeanTrainer if options.fault == "token_mean" else SFTTrainer
    return kind(model, config, train_dataset=Dataset.from_dict({"text": texts(2, 24)}), processing_class=tokenizer())


def dpo():
    from trl import DPOConfig, DPOTrainer

    # DDP gives every rank the policy of rank 0. Nothing does so for the reference model.
    seed = int(os.environ["RANK"]) if options.fault == "reference_seed" else 0
    pairs = Dataset.from_dict({"prompt": texts(2, 6), "chosen": texts(2, 8), "rejected": texts(2, 8)})
    return DPOTrainer(
        llama(seed), llama(seed), DPOConfig(**SETTINGS), train_dataset=pairs, processing_class=tokenizer()
    )


def grpo():
    from trl import GRPOConfig, GRPOTrainer

    def early_words(completions, **columns):
        return [float(sum(word in WORDS[:30] for word in completion.split())) for completion in completions]

    # The completions of one prompt are shared out between the ranks, so equal draws give equal completions.
    config = GRPOConfig(**SETTINGS, num_generations=16, max_completion_length=6)
    prompts = Dataset.from_dict({"prompt": texts(2, 6)})
    trainer = GRPOTrainer(llama(), early_words, config, train_dataset=prompts, processing_class=tokenizer())
    if options.fault == "one_seed":
        set_seed(config.seed)  # undoes the seed that the trainer has just given each rank
    return trainer


if options.zero:
    SETTINGS.update(deepspeed_settings(options.zero))
trainer = {"sft": sft, "dpo": dpo, "grpo": grpo}[options.trainer]()
if options.zero:
    assert trainer.is_deepspeed_enabled, "accelerate has put DDP in DeepSpeed's place"
trainer.train()
print("trained with", type(trainer.model_wrapped).__name__, "and", type(trainer.optimizer.optimizer).__name__)
