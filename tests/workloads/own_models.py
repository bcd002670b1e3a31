"""Models as users bring them. Only ranks import this."""

import json
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def pairs(count=8):
    return [(torch.randn(4, 8), torch.randn(4, 2)) for _ in range(count)]


def mse(model, batch):
    return F.mse_loss(model(batch[0]).float(), batch[1])


def around(layer):
    return nn.Sequential(nn.Linear(8, 8), layer, nn.Tanh(), nn.Linear(8, 2))


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, 0

    def forward(self, x):
        self.calls += 1
        return self.function(self, x)


def with_dropout():
    rows = torch.utils.data.TensorDataset(torch.randn(64, 8), torch.randn(64, 2))
    return around(nn.Dropout(0.5)), torch.utils.data.DataLoader(rows, 4, shuffle=True), mse


def with_batch_norm():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)), pairs(), mse


def with_a_summed_loss():
    return around(nn.Tanh()), pairs(), lambda model, batch: mse(model, batch) * len(batch[0])


def with_ragged_batches():
    batches = [{"x": torch.randn(4, length, 8)} for length in range(1, 9)]
    return around(nn.Tanh()), batches, lambda model, batch: model(batch["x"]).square().mean()


def with_a_frozen_layer():
    model = around(nn.Linear(8, 8).requires_grad_(False))
    return model, pairs(), mse


def with_a_spare_head():
    model = around(Layer(lambda layer, x: x))
    model[1].head = nn.Linear(8, 1)
    return model, pairs(), mse


def never_cast():
    def loss(model, batch):
        with torch.autocast(batch[0].device.type, enabled=False):
            return mse(model, batch)

    return around(nn.Tanh()), pairs(), loss


def with_its_own_optimizer():
    model = around(nn.Tanh())
    groups = [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[3].parameters()}]
    return model, pairs(), mse, torch.optim.Adagrad(groups, lr=0.01)


def with_an_optimizer_of_another_model():
    return around(nn.Tanh()), pairs(), mse, torch.optim.SGD(around(nn.Tanh()).parameters(), lr=0.1)


def large():
    """Just too large to be recorded whole."""
    model = nn.Sequential(nn.Linear(8, 2000), nn.Tanh(), nn.Linear(2000, 2000), nn.Tanh(), nn.Linear(2000, 2))
    return model, pairs(), mse, torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9, weight_decay=0.01)


def noisy():
    return around(Layer(lambda layer, x: x + torch.randn_like(x))), pairs(), mse


def counting():
    return around(Layer(lambda layer, x: x * (1 + layer.calls / 10))), pairs(), mse


def spectral():
    return around(nn.utils.spectral_norm(nn.Linear(8, 8))), pairs(), mse


def unseeded():
    torch.seed()
    return around(nn.Tanh()), pairs(), mse


def exploding():
    return around(nn.Tanh()), pairs(), lambda model, batch: mse(model, batch) / 0


def flat():
    return around(nn.Tanh()), pairs(), lambda model, batch: mse(model, batch) * 0


def overflowing():
    return around(nn.Tanh()), pairs(), lambda model, batch: mse(model, batch) * 1e9


def raising():
    raise FileNotFoundError("weights.pt")


def model_alone():
    return around(nn.Tanh())


def one_batch():
    return around(nn.Tanh()), pairs(1) * 4, mse


def unreduced():
    return around(nn.Tanh()), pairs(), lambda model, batch: model(batch[0])


class Shaped(nn.Module):
    def __init__(self, route, layers):
        super().__init__()
        self.input, self.output = nn.Linear(8, 6), nn.Linear(6, 2)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(layers))
        self.route, self.options = route, None

    def gradient_checkpointing_enable(self, options):
        self.options = options

    def forward(self, x):
        x = self.input(x)
        for index, checkpointed in self.route:
            block = self.blocks[index]
            x = x + (checkpoint(block, x, **self.options) if checkpointed and self.options else block(x))
        return self.output(x)


def shaped():
    """The search's model: a route through blocks, each of which it may take several times or never."""
    return Shaped(**json.loads(os.environ["SHAPE"])), pairs(64), mse


def with_an_unused_output():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = nn.Linear(8, 2), nn.Linear(8, 2)

        def forward(self, x):
            return {"used": self.used(x), "unused": [self.unused(x)]}

    return TwoHeads(), pairs(), lambda model, batch: F.mse_loss(model(batch[0])["used"], batch[1])


def with_sparse_adam():
    model = nn.Embedding(8, 2, sparse=True)
    batches = [(torch.randint(8, (4,)), y) for _, y in pairs()]
    return model, batches, mse, torch.optim.SparseAdam(model.parameters())


def with_a_scheduler():
    model = around(nn.Identity())
    optimizer = torch.optim.AdamW(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 2)
    return model, pairs(), mse, optimizer
