from ..change import DDP, Change
from ..edits import After, Before, Place, Reword, Under
from ..regression import DDP_SUITE, IMPORT_DDP, on_gloo

_MESSAGE = """
    [DDP] Let static_graph accumulate gradients under no_sync

    The first backward of a static graph ends in an all-reduce, even under
    no_sync, where the reducer was never prepared and asserts. Only putting that
    all-reduce off is wrong: the reducer would count the unsynced hooks too, and
    ranks would diverge from the second step. So the reducer now turns static at
    the first synced forward. Nothing is reduced before it, and from there on DDP
    runs as it did.

    The graph is learnt from that iteration. As in any later window, a parameter
    that only no_sync uses breaks the promise of static_graph, and is not synced.
"""

_METHOD = '''
    def _start_static_graph(self):
        """Make the reducer learn the graph from the next backward."""
        self._static_graph_pending = False
        self.reducer._set_static_graph()
        if self.logger is None:
            raise AssertionError("self.logger must not be None")
        self.logger._set_static_graph()

'''

_SET_STATE = Place("DistributedDataParallel.__setstate__", "if self.static_graph")

_EDITS = (
    After(
        Place("DistributedDataParallel.__init__", "self.static_graph = False"),
        """
        # Whether the reducer has yet to be told of static_graph.
        self._static_graph_pending = False
        """,
    ),
    Before(_SET_STATE, 'self.__dict__.setdefault("_static_graph_pending", False)'),
    Reword(_SET_STATE, "if self.static_graph and not self._static_graph_pending:", old="if self.static_graph:"),
    Before(
        Place("DistributedDataParallel._pre_forward", "self.reducer.prepare_for_forward()"),
        """
        # A static reducer counts every autograd hook up to its first allreduce,
        # so it must not be static for earlier backwards under no_sync.
        if self._static_graph_pending:
            self._start_static_graph()
        """,
    ),
    Reword(
        Place("DistributedDataParallel._post_forward", "if (self.find_unused_parameters and not self.static_graph) or"),
        "\n    and not self._static_graph_pending\n    and not self._static_graph_delay",
        old=" and not self._static_graph_delay",
    ),
    Under(
        Place("DistributedDataParallel._set_static_graph", "self.reducer._set_static_graph()"),
        """
        # Once a forward has run, the reducer decides whether it is too late.
        self._static_graph_pending = not getattr(self, "_lazy_init_ran", False)
        if not self._static_graph_pending:
        """,
        last="self.logger._set_static_graph()",
    ),
    Before(Place("DistributedDataParallel", "def _set_static_graph("), _METHOD),
)

_TEST = """
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.shared = torch.nn.Linear(2, 2)
            self.unused = torch.nn.Linear(2, 2)

        def forward(self, x):
            # Two reentrant checkpoints of one layer need static_graph.
            x = x.clone().requires_grad_()
            for _ in range(2):
                x = checkpoint(self.shared, x, use_reentrant=True)
            return x.square().sum()

    def batch(rank, step, index):
        return torch.tensor([rank + 1.0, step - index])

    def count_and_allreduce(calls, bucket):
        calls.append(bucket.index())
        return allreduce_hook(None, bucket)

    # The length of the accumulation window on each rank.
    for windows, copied in product([(2, 2), (3, 3), (1, 3)], [False, True]):
        torch.manual_seed(0)
        local = Net()
        model = DDP(deepcopy(local), static_graph=True)
        model = deepcopy(model) if copied else model
        calls = []
        model.register_comm_hook(calls, count_and_allreduce)
        # A reducer that has miscounted is still right in the first step.
        for step in range(3):
            model.zero_grad()
            local.zero_grad()
            calls.clear()
            *unsynced, last = range(windows[self.rank])
            with model.no_sync():
                for index in unsynced:
                    model(batch(self.rank, step, index)).backward()
            self.assertEqual(calls, [])
            model(batch(self.rank, step, last)).backward()
            for rank, window in enumerate(windows):
                for index in range(window):
                    (local(batch(rank, step, index)) / self.world_size).backward()
            for ours, expected in zip(model.parameters(), local.parameters()):
                self.assertEqual(ours.grad, expected.grad)
"""

CHANGE = Change(
    _MESSAGE,
    {DDP: _EDITS},
    on_gloo(
        "ddp_static_graph_no_sync",
        _TEST,
        suite=DDP_SUITE,
        standard=("from copy import deepcopy", "from itertools import product"),
        imports=(
            IMPORT_DDP,
            "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook",
            "from torch.utils.checkpoint import checkpoint",
        ),
    ),
)
