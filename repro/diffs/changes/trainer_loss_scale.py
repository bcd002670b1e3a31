from ..change import Change
from ..edits import After, Before, Place
from ..regression import Regression

_MESSAGE = """
    Trainer: do not scale a loss that ignores num_items_in_batch

    The Trainer took **kwargs in a model's forward to mean that its loss is divided
    by num_items_in_batch. It then did not divide by the accumulation steps, and
    multiplied by the processes. Most heads ignore the argument and return a mean,
    so their gradients were too large by both factors.

    A signature cannot tell the two apart, so the first microbatch now runs twice
    more, without gradients and with two counts. If the loss is the same, it is
    taken for a mean. A loss that is zero or not finite on all ranks decides
    nothing, and the next microbatch is tried. A subclass's compute_loss, a
    compute_loss_func and loss_is_scaled_for_ga = True are left as they were.
"""

_METHOD = '''
    def _check_loss_uses_num_items(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch) -> None:
        """Clears `model_accepts_loss_kwargs` if the model's loss does not depend on `num_items_in_batch`."""
        if getattr(self, "_loss_kwargs_checked", False) or not self.model_accepts_loss_kwargs:
            return
        has_own_loss = self.compute_loss_func is not None or type(self).compute_loss is not Trainer.compute_loss
        if has_own_loss or self.loss_is_scaled_for_ga:
            return

        device, losses = self.args.device, []
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        rng = {"devices": []} if device.type == "cpu" else {"devices": [device], "device_type": device.type}
        # The counts are far apart, so that even a small term that uses them shows.
        for count in (1, 1_000_000):
            with torch.no_grad(), torch.random.fork_rng(**rng), self.compute_loss_context_manager():
                loss = self.compute_loss(model, dict(inputs), num_items_in_batch=num_items_in_batch * 0 + count)
                losses.append(loss.float().mean().item())
                for buffer, kept in buffers:
                    buffer.copy_(kept)

        # The ranks decide together, since one may have no label. The tolerance is a few roundings in bfloat16.
        telling, same = math.isfinite(losses[0]) and losses[0] != 0, math.isclose(*losses, rel_tol=0.02)
        votes = torch.tensor([[telling and same, telling and not same]], dtype=torch.int64, device=device)
        ignoring, using = self.accelerator.gather(votes).sum(0).tolist()
        self._loss_kwargs_checked = bool(ignoring or using)
        if ignoring and not using:
            self.model_accepts_loss_kwargs = False

'''

_EDITS = (
    After(
        Place("Trainer.training_step", "if is_sagemaker_mp_enabled():"),
        """

        if num_items_in_batch is not None:
            self._check_loss_uses_num_items(model, inputs, num_items_in_batch)
        """,
    ),
    Before(Place("Trainer", "def training_step("), _METHOD),
)

_TEST = """\
import copy
import tempfile
import unittest

import torch

from transformers import LlamaConfig, LlamaForCausalLM, LlamaForSequenceClassification, Trainer, TrainingArguments


class TrainerLossScaleTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.tokens = torch.randint(1, 32, (4, 6))

    def check_step_is_that_of_one_batch(self, model_class, labels):
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = model_class(LlamaConfig(vocab_size=32, pad_token_id=0, **sizes))
        expected = copy.deepcopy(model)
        expected(self.tokens, labels=labels).loss.backward()
        torch.optim.SGD(expected.parameters(), lr=1.0).step()

        rows = [{"input_ids": row, "labels": label} for row, label in zip(self.tokens, labels)]
        with tempfile.TemporaryDirectory() as tmp_dir:
            args = TrainingArguments(
                tmp_dir,
                use_cpu=True,
                per_device_train_batch_size=2,
                gradient_accumulation_steps=2,
                max_steps=1,
                max_grad_norm=0,
                lr_scheduler_type="constant",
                save_strategy="no",
                report_to="none",
            )
            optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
            Trainer(model, args, train_dataset=rows, optimizers=(optimizer, None)).train()
        torch.testing.assert_close(model.state_dict(), expected.state_dict())

    def test_mean_loss_is_divided_by_accumulation_steps(self):
        self.check_step_is_that_of_one_batch(LlamaForSequenceClassification, self.tokens[:, 0] % 2)

    def test_counting_loss_is_not_divided_again(self):
        uneven = self.tokens.masked_fill(torch.arange(6) > torch.arange(1, 5)[:, None], -100)
        self.check_step_is_that_of_one_batch(LlamaForCausalLM, uneven)


if __name__ == "__main__":
    unittest.main()
"""

CHANGE = Change(
    _MESSAGE, {"transformers/trainer.py": _EDITS}, Regression("tests/trainer/test_trainer_loss_scale.py", _TEST)
)
