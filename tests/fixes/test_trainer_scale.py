"""The fix for the Trainer's factor gives one large batch's gradient, leaves a loss that counts alone, or refuses."""

import os

import pytest


def first_gradients(folder):
    """For each kind of model, the Trainer's first gradient as a multiple of one large batch's, or the refusal."""
    import copy

    import torch
    import torch.distributed as dist
    import transformers as hf

    from repro import fixes

    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2")
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 32,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    config, tokens = hf.LlamaConfig(**sizes, pad_token_id=0), torch.randint(1, 32, (8, 6))
    uneven = tokens.masked_fill(torch.arange(6) > torch.arange(1, 9)[:, None], -100)

    class Own(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss / 2

    def multiple(kind, labels, trainer_class=hf.Trainer):
        model = kind(config)
        single = copy.deepcopy(model)
        single(tokens, labels=labels).loss.backward()
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()
        arguments = hf.TrainingArguments(
            folder, use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=2, gradient_accumulation_steps=2,
            max_steps=1, max_grad_norm=0, lr_scheduler_type="constant", save_strategy="no", report_to="none",
        )  # fmt: skip
        rows = [{"input_ids": row, "labels": label} for row, label in zip(tokens, labels)]
        optimizers = torch.optim.SGD(model.parameters(), lr=1.0), None
        try:
            trainer_class(model, arguments, train_dataset=rows, optimizers=optimizers).train()
        except RuntimeError as refusal:
            return str(refusal)
        step = before - torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        wanted = torch.cat([parameter.grad.flatten() for parameter in single.parameters()])
        return 1 + float((step - wanted).norm() / wanted.norm())

    found = {"unfixed": multiple(hf.LlamaForSequenceClassification, tokens[:, 0] % 2)}
    with fixes.applied("trainer-loss-scale"):
        found["mean"] = multiple(hf.LlamaForSequenceClassification, tokens[:, 0] % 2)
        found["counting"] = multiple(hf.LlamaForCausalLM, uneven)
        found["own"] = multiple(hf.LlamaForSequenceClassification, tokens[:, 0] % 2, Own)
        found["no labels"] = multiple(hf.LlamaForCausalLM, torch.full_like(tokens, -100))
    return found


def test_the_fix_is_right_or_refuses(spawn, tmp_path):
    for found in spawn(lambda: first_gradients(str(tmp_path)), world_size=2, timeout=300):
        assert found["unfixed"] == pytest.approx(4, abs=1e-3)
        assert (found["mean"], found["counting"]) == pytest.approx((1, 1), abs=1e-4)
        assert "Own.compute_loss ignores num_items_in_batch" in found["own"]
        assert "zero or not finite on every rank" in found["no labels"]
