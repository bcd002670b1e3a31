"""The workloads that ship with the matrix. Each is built from the number of batches and of ranks."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Mapping

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .workload import Workload

_ROWS, _INPUTS, _WIDTH, _OUTPUTS = 4, 8, 16, 4
_WORDS = 32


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


def _tied(count: int) -> Workload:
    model = Net()
    model.block[2].weight = model.block[0].weight
    return Regression(model, _pairs(count))


class Routed(Workload):
    """Two experts of one shape. Each batch names its own, and the other is not called."""

    def __init__(self, count: int, expert_of: Callable[[int], int]) -> None:
        batches = []
        for index, pair in enumerate(_pairs(count)):
            batches.append((*pair, torch.full((_ROWS, 1), expert_of(index))))
        super().__init__(Net(), batches)
        self.model.experts = nn.ModuleList([nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH)])

    def losses(self, batch: Any, phase: int) -> tuple[Any, ...]:
        x, y, routes = batch
        features = mixed = self.model.features(x)
        for number, expert in enumerate(self.model.experts):
            if (routes == number).any():
                mixed = torch.where(routes == number, expert(features), mixed)
        return (F.mse_loss(self.model.output(mixed).float(), y),)


class SparseEmbedding(Regression):
    def __init__(self, count: int) -> None:
        model = Net()
        model.input = nn.Embedding(_WORDS, _WIDTH, sparse=True)
        super().__init__(model, [(torch.randint(_WORDS, (_ROWS,)), y) for _, y in _pairs(count)])

    def optimizers(self) -> list[Any]:
        return [torch.optim.SGD(self.parameters(), lr=0.05)]  # decay cannot be added to a sparse gradient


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
        # The HF Trainer is to treat this wrapper as it would the stock model, which it judges by its signature.
        takes_kwargs = inspect.getfullargspec(inspect.unwrap(self.model.forward)).varkw is not None
        self.accepts_loss_kwargs = getattr(self.model, "accepts_loss_kwargs", takes_kwargs)

    def row(self, index: int) -> dict[str, Any]:
        return {"index": index, "labels": self.batches[index % len(self.batches)][1]}

    def forward(self, index: Any, phase: int = 0, only: int | None = None, **from_trainer: Any) -> tuple[Any, ...]:
        if not from_trainer:
            return super().forward(index, phase, only)
        tokens, labels = self.batch(int(index))
        return (self.model(tokens, **{**from_trainer, "labels": labels}).loss,)

    def losses(self, batch: Any, phase: int) -> tuple[Any, ...]:
        return (F.cross_entropy(self.model(batch[0]).logits.float(), batch[1]),)

    def optimizers(self) -> list[Any]:
        return [torch.optim.AdamW(self.parameters(), lr=1e-3)]


BUILDERS: Mapping[str, Callable[[int, int], Workload]] = {
    "mlp": lambda count, ranks: Regression(Net(), _pairs(count)),
    "shared_block": lambda count, ranks: Regression(Net(block_runs=2), _pairs(count)),
    "unused_branch": lambda count, ranks: _unused_branch(count),
    "bert": lambda count, ranks: Bert(count),
    "gan_detach": lambda count, ranks: Gan(count, toggles=False),
    "gan_toggle": lambda count, ranks: Gan(count, toggles=True),
    "two_losses": lambda count, ranks: TwoLosses(count),
    # Batches are dealt round the ranks.
    "branch_by_rank": lambda count, ranks: Routed(count, lambda index: index % ranks % 2),
    "branch_by_micro_batch": lambda count, ranks: Routed(count, lambda index: index // ranks % 2),
    "tied": lambda count, ranks: _tied(count),
    "sparse_embedding": lambda count, ranks: SparseEmbedding(count),
}
