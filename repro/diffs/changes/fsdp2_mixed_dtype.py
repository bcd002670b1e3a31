from ..change import FSDP_GROUP, Change
from ..edits import Before, Place
from ..regression import FSDP_PRECISION_SUITE, on_gloo

_MESSAGE = """
    [FSDP2] Reduce new gradients beside ones that were accumulated

    A gradient that was kept from a backward without sync is in reduce_dtype, and
    one that is new in the last backward is in param_dtype. The reduce-scatter
    asserted that they are alike. Upcast the new ones, as a further backward
    without sync would have done. A group without such a mix is left as it is.
"""

_EDIT = Before(
    Place("FSDPParamGroup.post_backward", "max_input_buffers ="),
    """
    # Accumulated gradients are in the reduce dtype, and new ones may not be.
    if any(grad.dtype == self._reduce_dtype for grad in unsharded_grads):
        unsharded_grads = [grad.to(self._reduce_dtype) for grad in unsharded_grads]
    """,
)

_TEST = """
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.always = torch.nn.Linear(1, 2, bias=False)
            self.late = torch.nn.Linear(1, 2, bias=False)

        def forward(self, x, use_late):
            return self.always(x).sum() + (self.late(x).sum() if use_late else 0)

    mesh = init_device_mesh("cpu", (self.world_size,))
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    model = fully_shard(Net(), mesh=mesh, mp_policy=policy)
    for last in (False, True):
        model.set_requires_gradient_sync(last)
        model(torch.tensor([self.rank + 1.0]), use_late=last).backward()
    for layer, expected in ((model.always, 3.0), (model.late, 1.5)):
        grad = layer.weight.grad.full_tensor()
        self.assertEqual(grad, torch.full((2, 1), expected))
"""

CHANGE = Change(
    _MESSAGE,
    {FSDP_GROUP: (_EDIT,)},
    on_gloo(
        "fully_shard_late_gradient",
        _TEST,
        suite=FSDP_PRECISION_SUITE,
        imports=(
            "from torch.distributed.device_mesh import init_device_mesh",
            "from torch.distributed.fsdp import fully_shard, MixedPrecisionPolicy",
        ),
    ),
)
