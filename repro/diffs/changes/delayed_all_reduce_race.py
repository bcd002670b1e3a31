from ..change import DDP, Change
from ..edits import After, Place, Reword
from ..regression import DDP_SUITE, on_gloo

_HOOK = "DistributedDataParallel._delayed_all_reduce_hook"

CHANGE = Change(
    """
    [DDP] Wait for the delayed all-reduce before backward returns

    The all-reduce of delay_all_reduce_named_params was started and its handle
    dropped, so the optimizer could read a gradient that was half reduced. Wait at
    the end of the backward, which keeps the overlap with the rest of it.
    """,
    {
        DDP: (
            Reword(Place(_HOOK, "_ = dist.all_reduce("), "work = dist.all_reduce(", old="_ = dist.all_reduce("),
            After(
                Place(_HOOK, "work = dist.all_reduce("),
                "Variable._execution_engine.queue_callback(work.wait)  # type: ignore[call-arg,misc,union-attr]",
            ),
        ),
    },
    on_gloo(
        "ddp_delayed_all_reduce_wait",
        """
        net = torch.nn.Sequential(torch.nn.Linear(1, 1))
        trigger = torch.nn.Parameter(torch.ones(1))
        model = DDP(
            net,
            delay_all_reduce_named_params=[("0.weight", net[0].weight)],
            param_to_hook_all_reduce=trigger,
        )
        x = trigger * (self.rank + 1)
        if self.rank == 1:
            # After DDP's own bucket, which would hold rank 0 back too.
            x.register_hook(lambda grad: time.sleep(2))
        model(x).sum().backward()
        self.assertEqual(net[0].weight.grad.item(), 1.5)
        """,
        suite=DDP_SUITE,
        standard=("import time",),
    ),
)
