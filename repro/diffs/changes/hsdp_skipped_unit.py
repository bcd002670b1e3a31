from ..change import FSDP_GROUP, Change
from ..edits import After, Before, Place, Reword
from ..regression import FSDP_ACCUMULATION_SUITE, on_gloo

_MESSAGE = """
    [FSDP2] Keep HSDP's partial sum when microbatches use different parameters

    With set_requires_all_reduce(False), a group keeps one flat partial sum and
    adds it to its next reduction, as if that were of the same parameters. If the
    last microbatch skipped the group, the sum leaked into a later step. If it
    used other parameters, their gradients were mixed up.

    Now a parameter that has a part in the sum joins each reduction until the
    all-reduce, with zeros if need be, and the sum is laid out anew when another
    parameter comes in. As before, all ranks must use the same parameters.
"""

_POST_BACKWARD = "FSDPParamGroup.post_backward"

_EDITS = (
    After(
        Place("FSDPParamGroup.__init__", "self._partial_reduce_output"),
        """
        # The parameters that it holds, in order. Stale while it is None.
        self._partial_reduce_params: list[FSDPParam] = []
        """,
    ),
    Reword(
        Place(_POST_BACKWARD, "elif ("),
        "(self.reduce_scatter_unused_params or self._holds(fsdp_param))",
        old="self.reduce_scatter_unused_params",
    ),
    After(Place(_POST_BACKWARD, "self._wait_for_post_backward()"), "self._lay_out_partial_sum(fsdp_params_with_grad)"),
    Before(
        Place("FSDPParamGroup", "def finalize_backward("),
        '''
        def _holds(self, fsdp_param: FSDPParam) -> bool:
            """Whether the parameter has a gradient that awaits HSDP's all-reduce."""
            if self._partial_reduce_output is None:
                return False
            return any(held is fsdp_param for held in self._partial_reduce_params)

        def _lay_out_partial_sum(self, fsdp_params: list[FSDPParam]) -> None:
            """Give the partial sum the layout of a reduction of ``fsdp_params``."""
            partial = self._partial_reduce_output
            if partial is not None and len(fsdp_params) > len(self._partial_reduce_params):
                sizes = [param.padded_sharded_param_size.numel() for param in fsdp_params]
                with self.device_handle.stream(self.comm_ctx.reduce_scatter_stream):
                    wider, start = partial.new_zeros(sum(sizes)), 0
                    for param, part in zip(fsdp_params, wider.split(sizes)):
                        if self._holds(param):
                            part.copy_(partial[start : start + part.numel()])
                            start += part.numel()
                self._partial_reduce_output = wider
            self._partial_reduce_params = fsdp_params

        ''',
    ),
)

_TEST = """
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = torch.nn.Linear(2, 3)
            self.first = torch.nn.Linear(3, 3)
            self.second = torch.nn.Linear(3, 5)

        def forward(self, x, head):
            return getattr(self, head)(self.stem(x)).square().mean()

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    steps = [("first", "second"), ("second", "first", "first"), ("first",)]
    for own_groups in (True, False):
        torch.manual_seed(0)
        local = Net()
        model = deepcopy(local)
        for module in (model.first, model.second, model) if own_groups else [model]:
            fully_shard(module, mesh=mesh)
        for heads in steps:
            model.zero_grad()
            local.zero_grad()
            for index, head in enumerate(heads):
                model.set_requires_all_reduce(index == len(heads) - 1)
                batches = torch.randn(self.world_size, 2)
                model(batches[self.rank], head).backward()
                local(batches, head).backward()
            for ours, expected in zip(model.parameters(), local.parameters()):
                grad = None if ours.grad is None else ours.grad.full_tensor()
                self.assertEqual(grad is None, expected.grad is None)
                self.assertEqual(grad, expected.grad)
"""

CHANGE = Change(
    _MESSAGE,
    {FSDP_GROUP: _EDITS},
    on_gloo(
        "fully_shard_partial_sum",
        _TEST,
        suite=FSDP_ACCUMULATION_SUITE,
        standard=("from copy import deepcopy",),
        imports=(
            "from torch.distributed.device_mesh import init_device_mesh",
            "from torch.distributed.fsdp import fully_shard",
        ),
        world_size=4,
    ),
)
