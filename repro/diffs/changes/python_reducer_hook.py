from ..change import Change
from ..edits import Before, Place
from ..regression import IMPORT_DDP, PYTHON_REDUCER_SUITE, on_gloo

CHANGE = Change(
    """
    [DDP] Let allreduce_hook run under the Python reducer

    The Python reducer hands a comm hook (grad, param) in place of a bucket. The
    compressing hooks know that form, and allreduce_hook crashed on it. It now
    reduces the gradient as that reducer does when it has no hook.
    """,
    {
        "torch/distributed/algorithms/ddp_comm_hooks/default_hooks.py": (
            Before(
                Place("allreduce_hook", "return _allreduce_fut("),
                """
                if isinstance(bucket, tuple):
                    # The Python reducer passes (grad, param), and expects grad to be updated.
                    group = process_group if process_group is not None else dist.group.WORLD
                    grad = bucket[0]
                    return grad.copy_(
                        dist._functional_collectives.all_reduce(grad / group.size(), "sum", group)
                    )
                """,
            ),
        ),
    },
    on_gloo(
        "ddp_python_reducer_allreduce_hook",
        """
        with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
            for compiled in (False, True):
                net = torch.nn.Linear(1, 1, bias=False)
                model = DDP(net)
                model.register_comm_hook(None, allreduce_hook)
                loss = model(torch.tensor([self.rank + 1.0])).sum()
                compiler = torch.compile(backend="aot_eager")
                with compiled_autograd._enable(compiler) if compiled else nullcontext():
                    loss.backward()
                self.assertEqual(net.weight.grad.item(), 1.5)
        """,
        suite=PYTHON_REDUCER_SUITE,
        standard=("from contextlib import nullcontext",),
        imports=(
            IMPORT_DDP,
            "from torch._dynamo import compiled_autograd",
            "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook",
        ),
    ),
)
