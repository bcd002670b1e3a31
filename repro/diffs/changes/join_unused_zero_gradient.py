from ..change import DDP, Change
from ..edits import After, Place
from ..regression import DDP_SUITE, on_gloo

CHANGE = Change(
    """
    [DDP] Report no used parameters from a rank that has joined

    A joined rank kept sending the map of used parameters from its last iteration.
    A layer that no rank used any more then got a gradient of zero in place of
    None, and weight decay and momentum moved it.

    This is for find_unused_parameters. Under static_graph the reducer keeps the
    map of the first iteration, and only a change in C++ could renew it.
    """,
    {
        DDP: (
            After(
                Place("DistributedDataParallel._match_unused_params_allreduce", "locally_used_param_map ="),
                """
                # It still holds the last iteration's result, and a joined rank uses nothing.
                locally_used_param_map = torch.zeros_like(locally_used_param_map)
                """,
            ),
        ),
    },
    on_gloo(
        "ddp_join_unused_parameters",
        """
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.heads = torch.nn.ModuleList(
                    torch.nn.Linear(1, 1, bias=False) for _ in range(2)
                )

            def forward(self, x, head):
                return self.heads[head](x).sum()

        net = Net()
        model = DDP(net, find_unused_parameters=True)
        with model.join():
            for step in range(3 if self.rank == 0 else 1):
                model.zero_grad()
                model(torch.ones(1), self.rank).backward()
                self.assertEqual(net.heads[0].weight.grad.item(), 0.5)
                self.assertEqual(net.heads[1].weight.grad is None, step > 0)
        """,
        suite=DDP_SUITE,
    ),
)
