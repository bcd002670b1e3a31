from ..change import Change
from ..edits import Place, Reword
from ..regression import DYNAMO_SUITE, on_gloo

CHANGE = Change(
    """
    [dynamo] Let DDPOptimizer take buckets under 1 MiB

    DDPOptimizer took the first bucket to be 1 MiB whatever DDP was told, and then
    asserted that it is no larger than the others. DDP itself makes it no larger
    than bucket_cap_mb, so do the same. Nothing changes from 1 MiB up.
    """,
    {
        "torch/_dynamo/backends/distributed.py": (
            Reword(
                Place("DDPOptimizer.__init__", "self.first_bucket_cap = torch.distributed."),
                "min(\n    torch.distributed._DEFAULT_FIRST_BUCKET_BYTES, bucket_bytes_cap\n)",
                old="torch.distributed._DEFAULT_FIRST_BUCKET_BYTES",
            ),
        ),
    },
    on_gloo(
        "ddp_compile_small_bucket",
        """
        torch.manual_seed(0)
        local = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
        model = DDP(deepcopy(local), bucket_cap_mb=1e-4)
        compiled = torch.compile(model, backend="aot_eager")
        compiled(torch.full((8,), self.rank + 1.0)).sum().backward()
        local(torch.full((8,), 1.5)).sum().backward()
        for ours, expected in zip(model.parameters(), local.parameters()):
            self.assertEqual(ours.grad, expected.grad)
        """,
        suite=DYNAMO_SUITE,
        standard=("from copy import deepcopy",),
    ),
)
