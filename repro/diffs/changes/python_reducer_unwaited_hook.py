from ..change import DDP, Change
from ..edits import After, Place, Reword
from ..regression import IMPORT_DDP, PYTHON_REDUCER_SUITE, on_gloo

_HOOKS = "DistributedDataParallel._register_accum_grad_hook"

CHANGE = Change(
    """
    [DDP] Wait for a comm hook's future in the Python reducer

    Outside compiled autograd a compressing hook returns a future, which was
    dropped, so the optimizer stepped before the average had arrived. Wait for it,
    as the path without a hook waits for its all-reduce. A traced hook is unchanged.
    """,
    {
        DDP: (
            Reword(Place(_HOOKS, "hook(state,"), "result = hook(state,", old="hook(state,"),
            After(
                Place(_HOOKS, "result = hook(state,"),
                """
                if not torch.compiler.is_compiling():
                    if isinstance(result, torch._C.Future):
                        result.wait()
                """,
            ),
        ),
    },
    on_gloo(
        "ddp_python_reducer_hook_wait",
        """
        with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
            for compiled in (False, True):
                net = torch.nn.Linear(1, 1, bias=False)
                model = DDP(net)
                model.register_comm_hook(None, fp16_compress_hook)
                loss = model(torch.tensor([self.rank + 1.0])).sum()
                dist.barrier()
                if self.rank == 1:
                    time.sleep(2)
                compiler = torch.compile(backend="aot_eager")
                with compiled_autograd._enable(compiler) if compiled else nullcontext():
                    loss.backward()
                self.assertEqual(net.weight.grad.item(), 1.5)
        """,
        suite=PYTHON_REDUCER_SUITE,
        standard=("import time", "from contextlib import nullcontext"),
        imports=(
            IMPORT_DDP,
            "from torch._dynamo import compiled_autograd",
            "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import (\n    fp16_compress_hook,\n)",
        ),
    ),
)
