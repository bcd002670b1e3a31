"""Lightning's Bagua strategy fails with "can't set attribute" under manual optimization.

https://github.com/Lightning-AI/pytorch-lightning/issues/12534
Install, on Python 3.9: uv pip install --only-binary bagua-cuda113 --exclude-newer 2022-04-01
    torch==1.11.0 pytorch-lightning==1.6.0 bagua-cuda113==0.9.0
Run: python bagua_manual_optimization.py [VARIANT]. It starts its own ranks, and needs no GPU.

Lightning's strategy and Bagua's wrapper, hooks, buckets and algorithm are the real ones. Bagua's native layer is
replaced, because it needs a GPU, and because bagua.init_process_group() serves HTTP on every interface.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import traceback
import types
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WORLD_SIZE = 2
NEEDS = ("pytorch-lightning>=1.6,<2", "bagua")
PINS = ("torch==1.11.0", "pytorch-lightning", "bagua-cuda113==0.9.0")
NOTE = (
    "Bagua's native layer was replaced by torch.distributed. Lightning's strategy and Bagua's wrapper, hooks and "
    "buckets are the real ones."
)
VARIANTS = {
    "report": {
        "expect": "crash",
        "why": "After a manual training step, Lightning sets a flag that is read-only on Bagua's wrapper.",
    },
    "automatic": {"expect": "match", "why": "With automatic optimization Lightning never sets the flag."},
}
STEPS, BATCH = 4, 4


class NativeTensor:
    def __init__(self, name: str, torch_tensor: Any) -> None:
        self.values = torch_tensor.bagua_getter_closure

    def data_ptr(self) -> int:
        return self.values().data_ptr()

    def num_elements(self) -> int:
        return self.values().numel()

    num_elements_allocated = num_elements


class NativeBucket:
    def __init__(self, name: str, tensors: list[NativeTensor]) -> None:
        self.tensors = tensors
        self.clear_ops()

    def clear_ops(self) -> None:
        self.divisors: list[int] = []  # one for each all-reduce

    def append_centralized_synchronous_op(self, *communicators: Any, average: bool, **options: Any) -> None:
        self.divisors.append(WORLD_SIZE if average else 1)


class NativeBackend:
    """Communicates a bucket only once Bagua's hooks have marked all its tensors, so a missed hook shows."""

    def __init__(self, capacity: int, device_id: int) -> None:
        self.ready: set[NativeTensor] = set()

    def register_ordered_buckets(self, buckets: list[NativeBucket]) -> None:
        self.buckets = buckets

    def mark_communication_ready(self, tensor: NativeTensor, event: Any) -> None:
        self.ready.add(tensor)

    def wait_pending_comm_ops(self) -> None:
        for bucket in [bucket for bucket in self.buckets if self.ready.issuperset(bucket.tensors)]:
            self.ready.difference_update(bucket.tensors)
            for divisor in bucket.divisors:
                for tensor in bucket.tensors:
                    dist.all_reduce(tensor.values().div_(divisor))


# Before anything imports Lightning, which imports Bagua, which would load its CUDA library.
sys.modules["bagua_core"] = mock.Mock(
    BaguaTensorPy=NativeTensor, BaguaBucketPy=NativeBucket, BaguaCommBackendPy=NativeBackend
)


def connect_bagua_to_torch() -> None:
    """Does the work of bagua.init_process_group(), without CUDA streams, NCCL or a socket."""
    import bagua.torch_api as bagua
    import flask
    from bagua.service import AutotuneService
    from bagua.torch_api.data_parallel import bagua_distributed
    from pytorch_lightning.strategies import bagua as strategy

    def broadcast_object(value: Any, src: int = 0) -> Any:
        values = [value]
        dist.broadcast_object_list(values, src)
        return values[0]

    def allreduce_inplace(tensor: Any, op: Any) -> None:
        dist.all_reduce(tensor, {bagua.ReduceOp.SUM: dist.ReduceOp.SUM}[op])  # Lightning sums the loaders' lengths

    def post(url: str, json: Any, **options: Any) -> Any:
        reply = autotune.post(url[url.index("/api/") :], json=json)
        return types.SimpleNamespace(status_code=reply.status_code, json=lambda: reply.get_json(force=True))

    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(WORLD_SIZE))
    os.environ["MASTER_PORT"] = "0"  # unused, but without it Lightning opens a socket to find one
    torch.cuda.Event = torch.cuda.current_stream = torch.cuda.set_device = mock.Mock()
    bagua.init_process_group = mock.Mock(side_effect=RuntimeError("it would serve HTTP on every interface"))
    bagua.communication._default_pg = bagua.communication.new_group(list(range(WORLD_SIZE)), stream=mock.Mock())
    bagua.communication.get_communicator = mock.Mock()
    bagua_distributed.broadcast = lambda tensor, src, comm: dist.broadcast(tensor.data, src)
    vars(strategy).update(barrier=dist.barrier, broadcast_object=broadcast_object, allreduce_inplace=allreduce_inplace)
    # Bagua's own service lays out the buckets, called in this process.
    autotune = AutotuneService(world_size=WORLD_SIZE).setup_app(flask.Flask(__name__)).test_client()
    bagua.communication.get_hyperparameters_service_client().session = types.SimpleNamespace(post=post)


def build(rank: int | None) -> Any:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))


def data(device: Any) -> tuple[Any, Any]:
    rows = torch.randn(STEPS * BATCH * WORLD_SIZE, 10, generator=torch.Generator().manual_seed(1)).to(device)
    return rows[:, :8], rows[:, 8:]


def train(model: Any, variant: str, rank: int, device: Any) -> None:
    import pytorch_lightning as pl
    from pytorch_lightning.plugins.environments import LightningEnvironment

    class Task(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model
            self.automatic_optimization = variant == "automatic"

        def training_step(self, batch: Any, batch_idx: int) -> Any:
            loss = mse_loss(self.model(batch[0]), batch[1])
            if not self.automatic_optimization:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    connect_bagua_to_torch()
    dataset = TensorDataset(*data(device))
    loader = DataLoader(dataset, BATCH, sampler=DistributedSampler(dataset, shuffle=False))
    ranks = {"parallel_devices": [device] * WORLD_SIZE, "cluster_environment": LightningEnvironment()}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    pl.Trainer(strategy=pl.strategies.BaguaStrategy(**ranks), max_epochs=1, **quiet).fit(Task(), loader)


def reference(model: Any, variant: str, device: Any) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in zip(*(column.chunk(STEPS) for column in data(device))):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()


def worker(rank: int, variant: str, store: str) -> None:
    on_gpus = torch.cuda.device_count() >= WORLD_SIZE
    device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    os.environ["LOCAL_RANK"] = str(rank)  # tells Lightning that the ranks exist
    dist.init_process_group("nccl" if on_gpus else "gloo", f"file://{store}", rank=rank, world_size=WORLD_SIZE)
    model, single = build(rank).to(device), build(None).to(device)
    try:
        train(model, variant, rank, device)
    except Exception:
        traceback.print_exc()  # spawn may report only a peer's lost connection
        raise
    reference(single, variant, device)
    wanted = single.state_dict()
    gap = sum(float((w.cpu() - wanted[name].cpu()).abs().max()) for name, w in model.state_dict().items())
    print(f"rank {rank}: {'match' if gap < 1e-5 else 'mismatch'}, weights are {gap:.1e} from one device", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    sys.exit(0 if gap < 1e-5 else 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant", nargs="?", choices=VARIANTS, default=next(iter(VARIANTS)))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (parser.parse_args().variant, f"{folder}/store"), WORLD_SIZE)
