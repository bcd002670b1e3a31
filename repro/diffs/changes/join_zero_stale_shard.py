from ..change import Change
from ..edits import After, Before, Place, Under
from ..regression import IMPORT_DDP, on_gloo

_MESSAGE = """
    [ZeRO] Step a joined rank's shard when and as the active ranks do

    A joined rank stepped its shard after every forward of the others, on whatever
    .grad it had left. So those parameters stopped training, or got one stale
    gradient again and again, and with gradient accumulation the ranks hung.

    Now an active rank announces each step, as a negative value in the all-reduce
    that joined ranks wait on, and hands over the gradients, weights and settings
    of their shards. Clipping, schedulers and skipped steps thus reach them too.
    The active ranks must step together, and a closure must be called only once.
    Nothing changes with overlap_with_ddp or throw_on_early_termination.
"""

_JOIN_EDITS = (
    After(
        Place("Join._set_joinable_configs", "for joinable in self._joinables:"),
        """
        for index, joinable in enumerate(self._joinables):
            joinable._join_index = index
        """,
    ),
    After(Place("Joinable.__init__", "self._join_config ="), "self._join_index = 0"),
    After(
        Place("Join.__exit__", "num_nonjoined_procs ="),
        """
        if num_nonjoined_procs < 0:
            # See _notify_own_round(). The other joinables take no part in it.
            index = torch.zeros(1, device=self._device)
            dist.all_reduce(index, dist.ReduceOp.MAX, group=self._process_group)
            self._joinables[int(index.item())]._shadow_own_round()  # type: ignore[attr-defined]
            is_last_joiner = False
            continue
        """,
    ),
    Before(
        Place("Join", "def _notify_procs_to_terminate("),
        '''
        @staticmethod
        def _notify_own_round(joinable: Joinable) -> None:
            """Make the joined processes call the joinable's ``_shadow_own_round()``."""
            device, group = joinable.join_device, joinable.join_process_group
            dist.all_reduce(-torch.ones(1, device=device), group=group)
            index = torch.full((1,), float(joinable._join_index), device=device)
            dist.all_reduce(index, dist.ReduceOp.MAX, group=group)

        ''',
    ),
)

_METHODS = '''
    def _announces_steps(self) -> bool:
        config = self._join_config
        if self._overlap_with_ddp or config.throw_on_early_termination:
            return False
        return config.enable

    def _announce_step(self, closure):
        """Return the closure to step with: the gradients exist only after it."""

        def closure_then_announce():
            loss = closure()
            self._announce_step(None)
            return loss

        if closure is not None:
            return closure_then_announce
        Join._notify_own_round(self)
        self._hand_over_shards(is_joined_rank=False)
        return None

    def _shadow_own_round(self) -> None:
        """Take the step that the active ranks have announced."""
        own_grads = [param.grad for param in self._all_params]
        self._hand_over_shards(is_joined_rank=True)
        # The step's pre-hooks have acted on what was handed over, and the active
        # ranks need no notice of it.
        hooks, config = self._optimizer_step_pre_hooks, self._join_config
        self._optimizer_step_pre_hooks = collections.OrderedDict()
        self._join_config = config._replace(enable=False)
        try:
            self.step()
        finally:
            self._optimizer_step_pre_hooks, self._join_config = hooks, config
        # No zero_grad() follows on this rank.
        for param, grad in zip(self._all_params, own_grads):
            param.grad = grad

    @torch.no_grad()
    def _hand_over_shards(self, is_joined_rank: bool) -> None:
        """Give the joined ranks all that the training loop may have changed."""
        group, device = self.process_group, self.join_device
        table = torch.zeros(self.world_size, device=device)
        table[self.rank] = is_joined_rank
        dist.all_reduce(table, group=group)
        joined = table.tolist()
        if not any(joined):
            return
        source = dist.get_global_rank(group, joined.index(0))
        orphans = [p for p in self._all_params if joined[self._param_to_rank[p]]]

        def from_source(obj):
            message = [obj]
            dist.broadcast_object_list(message, source, group, device)
            return message[0]

        def tensor_from_source(tensor, like):
            sends = self.global_rank == source
            tensor = tensor.contiguous() if sends else like.new_empty(like.shape)
            dist.broadcast(tensor, source, group)
            return tensor

        settings, layouts = from_source(
            (
                [{**param_group, "params": None} for param_group in self.param_groups],
                [None if p.grad is None else p.grad.is_sparse for p in orphans],
            )
        )
        for param, is_sparse in zip(orphans, layouts):
            weights, grad = tensor_from_source(param, param), None
            if is_sparse:
                grad = None if is_joined_rank else param.grad.cpu()
                grad = from_source(grad).to(param.device)
            elif is_sparse is not None:
                grad = tensor_from_source(param.grad, param)
                grad = torch.empty_like(param).copy_(grad)
            if is_joined_rank:
                param.data.copy_(weights)
                param.grad = grad
        if is_joined_rank:
            for param_group, values in zip(self.param_groups, settings):
                del values["params"]
                for key, value in values.items():
                    if torch.is_tensor(param_group.get(key)):
                        value = value.to(param_group[key].device)
                    param_group[key] = value

'''

_LOCAL_STEP = "ZeroRedundancyOptimizer._local_step"

_ZERO_EDITS = (
    Under(Place("_ZeROJoinHook.main_hook", "self.zero.step()"), "if not self.zero._announces_steps():"),
    Under(
        Place(_LOCAL_STEP, "Join.notify_join_context("),
        """
        if self._announces_steps():
            closure = self._announce_step(closure)
        else:
        """,
    ),
    Before(Place("ZeroRedundancyOptimizer", "def _local_step("), _METHODS),
)

_TEST = """
    def batch(rank, index):
        return torch.tensor([rank + 1.0, index - 1.0])

    def train(model, optimizer, steps, window, loss_of):
        for step in range(steps):
            optimizer.zero_grad()
            for index in range(step * window, (step + 1) * window):
                loss_of(index).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
            optimizer.step()

    steps = (4, 2)
    for window in (1, 2):
        torch.manual_seed(0)
        local = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model = DDP(deepcopy(local))
        options = {"lr": 0.1, "momentum": 0.9}
        zero = ZeroRedundancyOptimizer(model.parameters(), SGD, **options)

        def own_loss(index):
            return model(batch(self.rank, index)).square().sum()

        def mean_loss(index):
            active = [r for r, count in enumerate(steps) if index < count * window]
            total = sum(local(batch(r, index)).square().sum() for r in active)
            return total / len(active)

        with Join([model, zero], divide_by_initial_world_size=False):
            train(model, zero, steps[self.rank], window, own_loss)
        train(local, SGD(local.parameters(), **options), 4, window, mean_loss)
        self.assertEqual(list(model.parameters()), list(local.parameters()))
"""

CHANGE = Change(
    _MESSAGE,
    {
        "torch/distributed/algorithms/join.py": _JOIN_EDITS,
        "torch/distributed/optim/zero_redundancy_optimizer.py": _ZERO_EDITS,
    },
    on_gloo(
        "zero_join_steps",
        _TEST,
        standard=("from copy import deepcopy",),
        imports=(
            IMPORT_DDP,
            "from torch.distributed.algorithms.join import Join",
            "from torch.distributed.optim import ZeroRedundancyOptimizer",
            "from torch.optim import SGD",
        ),
    ),
)
