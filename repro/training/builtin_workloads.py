"""The workloads that ship with the matrix. Each is built from the number of batches that the run needs."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .workload import Workload

_ROWS, _INPUTS, _WIDTH, _OUTPUTS = 4, 8, 16, 4


def _pairs(count: int) -> list[tuple[Any, Any]]:
    return [(torch.randn(_ROWS, _INPUTS), torch.randn(_ROWS, _OUTPUTS)) for _ in range(count)]


class Net(nn.Module):
    """Input layer, block, output layer."""

    def __init__(self, block_runs: int = 1) -> None:
        super().__init__()
        self.input = nn.Linear(_INPUTS, _WIDTH)
        self.block = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, _WIDTH), nn.Tanh())
        self.output = nn.Linear(_WIDTH, _OUTPUTS)
        self.block_runs = block_runs
        self.checkpointing: Mapping[str, bool] = {}

    def gradient_checkpointing_enable(self, options: Mapping[str, bool]) -> None:
        self.checkpointing = options

    def features(self, x: Any) -> Any:
        hidden = self.input(x)
        for _ in range(self.block_runs):
            hidden = checkpoint(self.block, hidden, **self.checkpointing) if self.checkpointing else self.block(hidden)
        return hidden

    def forward(self, x: Any) -> Any:
        return self.output(self.features(x))


class Regression(Workload):
    def losses(self, batch: Any, phase: int) -> tuple[Any, ...]:
        return (F.mse_loss(self.model(batch[0]).float(), batch[1]),)


def _unused_branch(count: int) -> Workload:
    model = Net()
    model.unused = nn.Linear(_WIDTH, _WIDTH)
    return Regression(model, _pairs(count))


class TwoLosses(Workload):
    """Two heads on one trunk, with a backward for each."""

    losses_per_phase = 2

    def __init__(self, count: int) -> None:
        super().__init__(Net(), _pairs(count))
        self.model.second = nn.Linear(_WIDTH, _OUTPUTS)

    def losses(self, batch: Any, phase: int) -> tuple[Any, ...]:
        features = self.model.features(batch[0])
        first, second = self.model.output(features).float(), self.model.second(features).float()
        return F.mse_loss(first, batch[1]), F.mse_loss(second, -batch[1])


class Gan(Workload):
    """The generator trains, then the discriminator, which is kept apart by ``.detach()`` or by toggling."""

    phases = 2

    def __init__(self, count: int, toggles: bool) -> None:
        discriminator = nn.Sequential(nn.Linear(_OUTPUTS, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, 1))
        networks = nn.ModuleDict([("generator", Net()), ("discriminator", discriminator)])
        # Real rows are off centre. If they looked like fakes, the two halves of a loss would cancel to rounding.
        super().__init__(networks, [(noise, real + 2) for noise, real in _pairs(count)])
        self.toggles = toggles

    def losses(self, batch: Any, phase: int) -> tuple[Any, ...]:
        def score(samples: Any) -> Any:
            return self.model.discriminator(samples).float()

        noise, real = batch
        fake = self.model.generator(noise)
        if phase == 0:
            return (F.softplus(-score(fake)).mean(),)
        return (F.softplus(-score(real)).mean() + F.softplus(score(fake if self.toggles else fake.detach())).mean(),)


class Bert(Workload):
    def __init__(self, count: int) -> None:
        from transformers import BertConfig, BertForSequenceClassification

        config = BertConfig(
            vocab_size=64,
            hidden_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=64,
            max_position_embeddings=16,
            # At the usual 0.02 every row gives the same logits, and rows of opposite labels cancel to rounding.
            initializer_range=0.2,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
        batches = [(torch.randint(1, 64, (_ROWS, 12)), torch.randint(0, 2, (_ROWS,))) for _ in range(count)]
        super().__init__(BertForSequenceClassification(config), batches)

    def losses(self, batch: Any, phase: int) -> tuple[Any, ...]:
        return (F.cross_entropy(self.model(batch[0]).logits.float(), batch[1]),)

    def optimizers(self) -> list[Any]:
        return [torch.optim.AdamW(self.parameters(), lr=1e-3)]


BUILDERS: Mapping[str, Callable[[int], Workload]] = {
    "mlp": lambda count: Regression(Net(), _pairs(count)),
    "shared_block": lambda count: Regression(Net(block_runs=2), _pairs(count)),
    "unused_branch": _unused_branch,
    "bert": Bert,
    "gan_detach": lambda count: Gan(count, toggles=False),
    "gan_toggle": lambda count: Gan(count, toggles=True),
    "two_losses": TwoLosses,
}
