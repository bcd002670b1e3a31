from ..change import DDP, Change
from ..edits import After, Before, Edit, Place, Reword, Under
from ..regression import IMPORT_DDP, on_gloo

_MESSAGE = """
    [DDP] Let static_graph accumulate gradients under no_sync

    The first backward of a static graph ends in an all-reduce, even under
    no_sync, where the reducer was never prepared and asserts. Only putting that
    all-reduce off is wrong: the reducer would count the unsynced hooks too, and
    ranks would diverge from the second step. So the reducer now turns static at
    the first synced forward. Nothing is reduced before it, and from there on DDP
    runs as it did. As ever, under Join each rank must take part in that iteration.

    Lightning's manual optimization turns syncing off in the middle of a synced
    forward, and then calls reducer._delay_all_reduce() itself. The reducer is now
    ready for that call, so there the run's first backward is averaged, as asked.
    That leaves the sum as it is, if it is unsynced on all ranks or on none.
"""

_METHODS = '''
    def _start_static_graph(self):
        """Make the reducer learn the graph from the next backward."""
        self._static_graph_pending = False
        self.reducer._set_static_graph()
        if self.logger is None:
            raise AssertionError("self.logger must not be None")
        self.logger._set_static_graph()
        # That backward ends in an allreduce even if it runs inside the
        # module's forward, before _post_forward can prepare the reducer.
        self.reducer.prepare_for_backward([])

    def _check_accumulated_static_graph(self):
        """Raise for a gradient from no_sync that the learnt graph never syncs."""
        parameters, _ = self._build_params_for_reducer()
        used = self.reducer._get_local_used_map().tolist()
        for index, param in enumerate(parameters):
            if not used[index] and param.grad is not None and param.grad.any():
                raise RuntimeError(
                    "Your training graph has changed in this iteration: the "
                    f"parameter at index {index} was used only under no_sync. "
                    "This is not compatible with static_graph set to True."
                )

'''

_EDITS = (
    After(
        Place("_DDPSink.backward", "Variable._execution_engine.queue_callback("),
        """
        if ddp_weakref._static_graph_accumulated:
            Variable._execution_engine.queue_callback(  # type: ignore[call-arg,misc]
                ddp_weakref._check_accumulated_static_graph
            )
        """,
    ),
    After(
        Place("DistributedDataParallel.__init__", "self.static_graph = False"),
        """
        # Whether the reducer has yet to be told of static_graph, and whether a
        # forward ran under no_sync in the meantime.
        self._static_graph_pending = False
        self._static_graph_accumulated = False
        """,
    ),
    Edit(
        Place("DistributedDataParallel.__setstate__", "if self.static_graph:"),
        """
        # The new reducer has not learnt the graph.
        self._static_graph_pending = self.static_graph
        self._static_graph_accumulated = False
        self._static_graph_delay_allreduce_enqueued = False
        """,
    ),
    Before(
        Place("DistributedDataParallel._pre_forward", "if torch.is_grad_enabled() and self.require_backward_grad_sync"),
        """
        # A static reducer counts every autograd hook up to its first allreduce,
        # so it must not be static for the backwards that run under no_sync.
        if self._static_graph_pending and torch.is_grad_enabled():
            if self.require_backward_grad_sync:
                self._start_static_graph()
            else:
                self._static_graph_accumulated = True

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
    Before(Place("DistributedDataParallel", "def _set_static_graph("), _METHODS),
)

_TEST = """
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.shared = torch.nn.Linear(2, 2)
            self.spare = torch.nn.Linear(2, 2)

        def forward(self, x, use_spare=False):
            # Two reentrant checkpoints of one layer need static_graph.
            x = x.clone().requires_grad_()
            for _ in range(2):
                x = checkpoint(self.shared, x, use_reentrant=True)
            return (self.spare(x) if use_spare else x).square().sum()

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

    model = DDP(Net(), static_graph=True)
    with model.no_sync():
        model(torch.ones(2), use_spare=True).backward()
    with self.assertRaisesRegex(RuntimeError, "used only under no_sync"):
        model(torch.ones(2)).backward()
"""

CHANGE = Change(
    _MESSAGE,
    {DDP: _EDITS},
    on_gloo(
        "ddp_static_graph_no_sync",
        _TEST,
        standard=("from copy import deepcopy", "from itertools import product"),
        imports=(
            IMPORT_DDP,
            "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook",
            "from torch.utils.checkpoint import checkpoint",
        ),
    ),
)
