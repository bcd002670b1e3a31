from ..change import DDP, Change
from ..edits import Place, Reword
from ..regression import DDP_SUITE, on_gloo

CHANGE = Change(
    """
    [DDP] Do not shadow the used-parameter all-reduce of a static graph

    Once a static graph is learnt, the reducer stops all-reducing its map of used
    parameters, whatever find_unused_parameters says. A rank that had joined went
    on sending it, so its collectives no longer paired up with the others'.
    """,
    {
        DDP: (
            Reword(
                Place("_DDPJoinHook.main_hook", "if ddp.find_unused_parameters:"),
                "find_unused_parameters and not ddp.static_graph:",
                old="find_unused_parameters:",
            ),
        ),
    },
    on_gloo(
        "ddp_join_static_graph",
        """
        net = torch.nn.Linear(4, 1, bias=False)
        model = DDP(net, static_graph=True, find_unused_parameters=True)
        with model.join():
            for step in range(5 if self.rank == 0 else 2):
                model.zero_grad()
                model(torch.ones(4)).sum().backward()
                expected = torch.full((1, 4), 1.0 if step < 2 else 0.5)
                self.assertEqual(net.weight.grad, expected)
        """,
        suite=DDP_SUITE,
    ),
)
