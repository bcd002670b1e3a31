"""The schedule reads each rank's own loss, and torch warns. A library's compiled helper has no gradient."""

import logging

import torch
import torch.distributed as dist

logging.getLogger("torch.nn").warning("Only rank 0 will save.")
logging.getLogger("torch.nn").warning("This way of counting ranks is deprecated.")
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
prepare = torch.compile(lambda x: x * 2, backend="eager")
for _ in range(3):
    optimizer.zero_grad()
    loss = model(prepare(torch.randn(4, 8))).square().mean()
    loss.backward()
    optimizer.step()
    schedule.step(loss.item())
dist.barrier()
