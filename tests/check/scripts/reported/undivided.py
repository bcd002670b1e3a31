"""accelerate accumulates four micro-batches. A plain backward skips its division."""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
net = nn.Linear(8, 2)
net, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.01))
backward = torch.Tensor.backward if sys.argv[1] == "plain" else accelerator.backward
for _ in range(24):
    with accelerator.accumulate(net):
        backward(F.mse_loss(net(torch.randn(4, 8)), torch.randn(4, 2)))
        optimizer.step()
        optimizer.zero_grad()
accelerator.wait_for_everyone()
