"""sparse-gradient-shared: a branch that is added to a sparse embedding gets the gradient that one process gives it."""

import pytest

from repro import fixes

BUG = "sparse-gradient-shared"


def train(fixed, shape="added", window=1, no_sync=False, comm_hook=False, wrapper="after_the_fix", options=None):
    """The worst relative error of a gradient against one process, in three steps."""
    import contextlib
    import copy

    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.dense, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
            self.table = nn.EmbeddingBag(4, 4, sparse=True) if shape == "bag" else nn.Embedding(4, 4, sparse=True)
            self.second = nn.Embedding(4, 4, sparse=True) if shape == "two_tables" else None

        def forward(self, x):
            total = self.dense(x) + self.table(x.topk(2).indices if shape == "bag" else x.argmax(1))
            if shape in ("two_tables", "used_twice"):
                total = total + (self.second or self.table)(x.argmin(1))
            return self.head(total).square().mean()

    torch.manual_seed(0)
    model, bugs = Model(), [BUG] if fixed else []
    alone = copy.deepcopy(model)
    fixes.apply(*bugs if wrapper != "before_the_fix" else [])
    ddp = nn.parallel.DistributedDataParallel(model, **options or {})
    fixes.apply(*bugs)
    if wrapper == "copied":
        ddp = copy.deepcopy(ddp)
    if comm_hook:
        ddp.register_comm_hook(None, allreduce_hook)
    optimizers, worst = [torch.optim.SGD(net.parameters(), 0.1) for net in (ddp, alone)], 0.0
    for _ in range(3):
        for index in range(window):
            data = torch.randn(dist.get_world_size(), 5, 4)
            with ddp.no_sync() if no_sync and index < window - 1 else contextlib.nullcontext():
                ddp(data[dist.get_rank()]).backward()
            alone(data.flatten(0, 1)).backward()
        for ours, theirs in zip(ddp.parameters(), alone.parameters(), strict=True):
            assert ours.grad.is_sparse == theirs.grad.is_sparse
            expected = theirs.grad.to_dense()
            worst = max(worst, float((ours.grad.to_dense() - expected).norm() / expected.norm()))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return worst


def slow(**job):
    return pytest.param(job, marks=pytest.mark.suites, id="-".join(f"{key}={value}" for key, value in job.items()))


@pytest.mark.parametrize(
    "job",
    [
        pytest.param({"shape": "two_tables", "wrapper": "before_the_fix"}, id="quick"),
        slow(shape="added"),
        slow(shape="two_tables"),
        slow(window=3),
        slow(comm_hook=True),
        slow(wrapper="copied"),
        slow(options={"find_unused_parameters": True}),
        slow(options={"static_graph": True}),
    ],
)
def test_the_other_branch_is_not_divided_twice(spawn, job):
    assert min(spawn(lambda: train(False, **job), backend="gloo")) > 0.1
    assert max(spawn(lambda: train(True, **job), backend="gloo")) < 1e-5


@pytest.mark.parametrize("job", [slow(shape="bag"), slow(shape="used_twice"), slow(window=3, no_sync=True)])
@pytest.mark.parametrize("fixed", [False, True])
def test_a_gradient_that_has_its_own_memory_stays_right(spawn, job, fixed):
    assert max(spawn(lambda: train(fixed, **job), backend="gloo")) < 1e-5
