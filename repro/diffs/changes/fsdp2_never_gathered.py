from ..change import Change
from ..edits import Before, Place
from ..regression import FSDP_PRECISION_SUITE, on_gloo

_MESSAGE = """
    [FSDP2] Accumulate gradients beside a module that has not run yet

    After a backward without gradient sync, every parameter upcasts its gradient
    to reduce_dtype. One that was never all-gathered has no unsharded parameter,
    and raised AttributeError. It has no gradient either, so pass over it, as the
    path with gradient sync does.
"""

_EDIT = Before(
    Place("FSDPParam.to_accumulated_grad_if_needed", "if ("),
    """
    if not hasattr(self, "_unsharded_param"):
        return
    """,
)

_TEST = """
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.used = torch.nn.Linear(1, 2, bias=False)
            self.spare = torch.nn.Linear(1, 2, bias=False)

        def forward(self, x):
            return self.used(x).sum()

    model = Net()
    mesh = init_device_mesh("cpu", (self.world_size,))
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for module in (model.used, model.spare, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    for sync in (False, True):
        model.set_requires_gradient_sync(sync)
        model(torch.tensor([self.rank + 1.0])).backward()
    self.assertEqual(model.used.weight.grad.full_tensor(), torch.full((2, 1), 3.0))
    self.assertIsNone(model.spare.weight.grad)
"""

CHANGE = Change(
    _MESSAGE,
    {"torch/distributed/fsdp/_fully_shard/_fsdp_param.py": (_EDIT,)},
    on_gloo(
        "fully_shard_never_gathered",
        _TEST,
        suite=FSDP_PRECISION_SUITE,
        imports=(
            "from torch.distributed.device_mesh import init_device_mesh",
            "from torch.distributed.fsdp import fully_shard, MixedPrecisionPolicy",
        ),
    ),
)
