"""One model as two stacks might compute it. The variable STACK says how this one differs."""

import array
import dataclasses
import os

import numpy
import torch
import torch.nn.functional as F
from torch import nn


def differs_by(change):
    return change in os.environ.get("STACK", "").split()


class Linear(nn.Linear):
    def forward(self, x):
        if differs_by("order"):  # another kernel: the same sum, in two halves that are each rounded
            (left, right), (first, second) = x.chunk(2, -1), self.weight.chunk(2, -1)
            return F.linear(right, second) + F.linear(left, first, self.bias)
        return super().forward(x)


class Attention(nn.Module):
    """The key's bias has a true gradient of zero, so all of what it gets is rounding."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (Linear(32, 32) for _ in range(3))

    def forward(self, x):
        return x + (self.query(x) @ self.key(x).transpose(1, 2) / 6).softmax(-1) @ self.value(x)


@dataclasses.dataclass
class Batch:
    number: int
    x: numpy.ndarray
    y: list
    lengths: object = None


def loss(model, batch):
    device = model[0].weight.device
    output = model(torch.tensor(batch.x, device=device)).float().mean(1)
    if differs_by("scale") or (differs_by("scale_of_the_last_batch") and batch.number == 7):
        output = output * 1.05
    return F.mse_loss(output, torch.tensor(batch.y, device=device))


def factory():
    model = nn.Sequential(Linear(8, 32), nn.GELU(), Attention(), nn.LayerNorm(32), Linear(32, 1))
    batches = [Batch(number, torch.randn(4, 5, 8).numpy(), torch.randn(4, 1).tolist()) for number in range(8)]
    model.register_buffer("prior", torch.full((3,), 2.0 if differs_by("buffer") else 1.0))
    batches[5].lengths = array.array("i", [5, 4 if differs_by("array") else 5])
    with torch.no_grad():
        if differs_by("weights"):
            model[4].bias += 0.01
        if differs_by("last_bit"):
            model[0].weight.copy_(model[0].weight.nextafter(torch.ones(())))
            batches[0].x = numpy.nextafter(batches[0].x, numpy.float32(9))
    if differs_by("labels"):
        batches[1].y[2][0] += 0.01
    if differs_by("shuffled"):
        batches.reverse()
    return model, batches, loss


def on_a_kink():
    """One unit's input is zero but for rounding, so any nudge switches it, and moves the first layer's gradient."""
    model = nn.Sequential(nn.Linear(2, 4, bias=False), nn.ReLU(), nn.Linear(4, 1))
    with torch.no_grad():
        model[0].weight[:3] = torch.tensor([1.0, -1.0])
        model[0].weight[3] = 0.1
    batches = [torch.rand(4, 1).expand(4, 2) + 1 for _ in range(8)]
    return model, batches, lambda model, x: (model(x) * (1.05 if differs_by("scale") else 1)).square().mean()
