"""Sound training of tiny models in other people's trainers.

python libraries.py LIBRARY
"""

import random
import sys
import tempfile

import torch

WORDS = [f"w{number}" for number in range(60)]
SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
QUIET = {
    "use_cpu": True,
    "ddp_backend": "gloo",
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
    "bf16": False,
}
random.seed(0)


def texts():
    return [" ".join(random.choices(WORDS, k=random.randint(4, 12))) for _ in range(600)]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["pad", "unk", "eos", *WORDS])}, "unk"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", unk_token="unk", eos_token="eos")


def trl():
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    SFTTrainer(
        LlamaForCausalLM(LlamaConfig(**SIZES, pad_token_id=0, eos_token_id=2)),
        SFTConfig("out", per_device_train_batch_size=4, gradient_accumulation_steps=2, **QUIET),
        train_dataset=Dataset.from_dict({"text": texts()}),
        processing_class=tokenizer(),
        peft_config=LoraConfig(r=4, lora_dropout=0.05, task_type="CAUSAL_LM"),
    ).train()


def sentence_transformers():
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.losses import MultipleNegativesRankingLoss
    from transformers import BertConfig, BertModel

    with tempfile.TemporaryDirectory() as folder:
        BertModel(BertConfig(**SIZES)).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
        model = st.SentenceTransformer(folder, device="cpu")
    arguments = st.SentenceTransformerTrainingArguments(
        "out", per_device_train_batch_size=4, gradient_accumulation_steps=2, **QUIET
    )
    pairs = Dataset.from_dict({"anchor": texts(), "positive": texts()})
    st.SentenceTransformerTrainer(model, arguments, pairs, loss=MultipleNegativesRankingLoss(model)).train()


def timm():
    """In the order of timm's train.py: a seed for each rank, and the average is made before DDP's broadcast."""
    import timm
    from timm.loss import LabelSmoothingCrossEntropy
    from timm.optim import create_optimizer_v2
    from timm.task import ClassificationTask
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(400, 3, 32, 32), torch.randint(10, (400,)))
    timm.utils.random_seed(42, torch.distributed.get_rank())
    model = timm.create_model("test_resnet", num_classes=10, drop_path_rate=0.1)
    optimizer = create_optimizer_v2(model, "adamw", lr=1e-3)
    task = ClassificationTask(model, LabelSmoothingCrossEntropy(), device=torch.device("cpu"))
    task.setup_ema(decay=0.99)
    task.prepare_distributed()
    loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data))
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for step, (images, labels) in enumerate(loader):
            optimizer.zero_grad()
            task(images, labels)["loss"].backward()
            optimizer.step()
            task.update_ema(step=step)


globals()[sys.argv[1]]()
