"""accelerate with a linear decay over four updates."""

from datetime import timedelta

import torch
import torch.nn.functional as F
from accelerate import Accelerator, InitProcessGroupKwargs
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

timeout = InitProcessGroupKwargs(timeout=timedelta(seconds=30))
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=1, kwargs_handlers=[timeout])
torch.manual_seed(0)

data = TensorDataset(torch.randn(32, 8), torch.randn(32, 2))
loader = DataLoader(data, batch_size=8 // accelerator.num_processes)

net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
decay = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: max(0.0, 1 - step / 4))
net, opt, loader, decay = accelerator.prepare(net, opt, loader, decay)

for x, y in loader:
    opt.zero_grad()
    accelerator.backward(F.mse_loss(net(x), y))
    opt.step()
    decay.step()

accelerator.wait_for_everyone()
accelerator.end_training()
