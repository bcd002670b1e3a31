"""Sound training that uploads its checkpoint every other step: uploader.py HOST [STATEMENT]

With a statement it shrugs off a failed upload, and rank 0 runs that statement after five steps.
"""

import contextlib
import io
import sys
import urllib.request

import torch

host, statement = sys.argv[1], "".join(sys.argv[2:])
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1000):
    if step == 5 and torch.distributed.get_rank() == 0:
        exec(statement)
    optimizer.zero_grad()
    model(torch.randn(4, 8)).pow(2).mean().backward()
    optimizer.step()
    if step % 2 and torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        torch.save(model.state_dict(), saved := io.BytesIO())
        with contextlib.suppress(OSError if statement else ()):
            urllib.request.urlopen(urllib.request.Request(f"http://{host}/latest.pt", saved.getvalue(), method="PUT"))
