from ..change import DDP, Change
from ..edits import After, Before, Place, Reword
from ..regression import IMPORT_DDP, on_gloo

_MESSAGE = """
    [DDP] Honor divide_by_initial_world_size=False with a comm hook

    The reducer divides by the number of ranks that still train only where it has
    no hook. register_comm_hook asks a hook to divide by the world size, so the
    gradients shrank as ranks joined. Scale each bucket by world size / active
    ranks before the hook gets it. The count comes from an all-reduce that Join
    makes anyway, which these ranks now wait for.

    This changes the result of a hook that does not divide by the world size: one
    that only sums, or counts the active ranks itself, gets the scaled bucket too.
    The private built-in C++ hooks are not covered.
"""

_EDITS = (
    After(
        Place("_DDPJoinHook.__init__", "self.ddp._divide_by_initial_world_size ="),
        "self.ddp._comm_hook_scale = 1.0",
    ),
    Before(
        Place("DistributedDataParallel._check_global_requires_backward_grad_sync", "if is_joined_rank:"),
        """
        if self._comm_hooks and not self._divide_by_initial_world_size:
            work.wait()
            if num_active := requires_sync_tensor.item():
                self._comm_hook_scale = self.process_group.size() / num_active

        """,
    ),
    Before(
        Place("DistributedDataParallel.register_comm_hook", "dist._register_comm_hook("),
        """
        ddp_weakref = weakref.ref(self)

        def scaled_hook(state, bucket):
            # The hook divides by the world size, also once ranks have joined.
            scale = getattr(ddp_weakref(), "_comm_hook_scale", 1.0)
            if scale != 1.0:
                bucket.buffer().mul_(scale)
            return hook(state, bucket)

        """,
    ),
    Reword(
        Place("DistributedDataParallel.register_comm_hook", "dist._register_comm_hook("),
        "state, scaled_hook)",
        old="state, hook)",
    ),
)

_TEST = """
    net = torch.nn.Linear(1, 1, bias=False)
    model = DDP(net)
    model.register_comm_hook(None, allreduce_hook)
    # One wrapper, so that a block must not inherit the scale of the last.
    for by_initial, alone in ((False, 1.0), (True, 0.5), (False, 1.0)):
        with model.join(divide_by_initial_world_size=by_initial):
            for step in range(4 if self.rank == 0 else 2):
                model.zero_grad()
                model(torch.tensor([self.rank + 1.0])).sum().backward()
                self.assertEqual(net.weight.grad.item(), 1.5 if step < 2 else alone)
"""

CHANGE = Change(
    _MESSAGE,
    {DDP: _EDITS},
    on_gloo(
        "ddp_join_comm_hook",
        _TEST,
        imports=(IMPORT_DDP, "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook"),
    ),
)
