from ..change import DDP, Change
from ..edits import After, Before, Place
from ..regression import DDP_SUITE, on_gloo

_MESSAGE = """
    [DDP] Keep accumulated gradients when a rank has joined

    Each synced backward averages the whole of .grad. That keeps an earlier average
    only if every rank sends it, and a joined rank sent zeros, so each further
    backward shrank what had been accumulated. Now, where one synced backward
    follows another, the active ranks first tell the joined ones what they hold,
    and those send it in place of zeros.

    No collective is added until a rank has joined: the all-reduce that announces
    a synced backward already counts the active ranks, which now read it as that
    backward begins. From then on there is a small all-reduce for each such
    backward, and one for each gradient that is not None.

    These stay as they were: a model with a comm hook, which may divide as it
    likes; a step that goes back to no_sync after a synced backward; the unsynced
    gradients of a rank that joins in mid-window; and the .grad that such a rank
    still holds after the block, as it missed a zero_grad().
"""

_METHODS = '''
    def _adds_to_averaged_grads(self, syncs):
        """Whether Join would shrink .grad. Every rank asks once for each forward."""
        follows_sync, self._last_forward_synced = self._last_forward_synced, syncs
        return syncs and follows_sync and self._divide_by_initial_world_size

    def _remove_sharing_hooks(self):
        for handle in self.__dict__.pop("_sharing_hooks", []):
            handle.remove()

    def _share_grads_before_backward(self, work, num_active):
        """Not in the forward, since zero_grad() may come after it."""

        def share_once(grads):
            self._remove_sharing_hooks()
            work.wait()
            if num_active.item() < self.process_group.size():
                self._share_averaged_grads(is_joined_rank=False)

        self._remove_sharing_hooks()  # of a forward that had no backward
        if self._adds_to_averaged_grads(self.require_backward_grad_sync):
            # A hook on the tensor would fire in torch.autograd.grad() too.
            self._sharing_hooks = [
                torch.autograd.graph.get_gradient_edge(p).node.register_prehook(
                    share_once
                )
                for p in self._module_parameters
                if p.requires_grad
            ]

    def _share_averaged_grads(self, is_joined_rank):
        """Put the active ranks' gradients in a joined rank's _grads_to_send."""
        if self._get_ddp_logging_data().get("comm_hook"):
            return
        parameters, _ = self._build_params_for_reducer()
        flags = [not is_joined_rank and p.grad is not None for p in parameters]
        holders = torch.tensor(flags, device=self.device).int()
        dist.all_reduce(holders, group=self.process_group)
        for param, num_holders in zip(parameters, holders.tolist()):
            if num_holders:
                total = param.new_zeros(param.shape)
                if not is_joined_rank and param.grad is not None:
                    total += param.grad.detach()
                dist.all_reduce(total, group=self.process_group)
                if is_joined_rank:
                    self._grads_to_send[param] = total / num_holders

    def _fill_joined_bucket(self, bucket):
        # The reducer divides as it fills a bucket.
        divisor = self.process_group.size()
        buffer, offset = bucket.buffer(), 0
        for param in bucket.parameters():
            grad = self._grads_to_send.pop(param, None)
            if grad is not None and buffer.is_sparse:
                bucket.set_buffer((grad / divisor).to_sparse(1))
            elif grad is not None:
                # A bucket keeps each gradient in its parameter's memory format.
                strides = torch.empty_like(param, device="meta").stride()
                buffer.as_strided(param.shape, strides, offset).copy_(grad / divisor)
            offset += param.numel()

'''

_EDITS = (
    After(
        Place("_DDPJoinHook.main_hook", "should_sync_backwards ="),
        """
        if ddp._adds_to_averaged_grads(should_sync_backwards):
            ddp._share_averaged_grads(is_joined_rank=True)
        """,
    ),
    Before(
        Place("DistributedDataParallel._check_global_requires_backward_grad_sync", "if is_joined_rank:"),
        """
        if not is_joined_rank and torch.is_grad_enabled():
            self._share_grads_before_backward(work, requires_sync_tensor)

        """,
    ),
    Before(
        Place("DistributedDataParallel._match_all_reduce_for_bwd_pass", "work = self.reducer._run_comm_hook("),
        """
        if self._grads_to_send:
            self._fill_joined_bucket(grad_bucket)
        """,
    ),
    Before(
        Place("DistributedDataParallel.join_hook", "return _DDPJoinHook("),
        """
        self._last_forward_synced = False
        self._grads_to_send = {}
        """,
    ),
    Before(Place("DistributedDataParallel", "def _sync_final_model("), _METHODS),
)

_TEST = """
    def batch(rank, index):
        seeded = torch.Generator().manual_seed(10 * rank + index)
        return torch.randn(1, 2, 2, 2, generator=seeded)

    # Rank 1 joins in the middle of the second step.
    counts, window = (9, 4), 3
    for as_views, to_none in product([False, True], repeat=2):
        torch.manual_seed(0)
        local = torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        model = DDP(deepcopy(local), gradient_as_bucket_view=as_views)
        with model.join():
            for index in range(counts[self.rank]):
                loss = model(batch(self.rank, index)).square().sum()
                # This accumulates nothing, and .grad may still be the last step's.
                torch.autograd.grad(loss, model.module.bias, retain_graph=True)
                if index % window == 0:
                    model.zero_grad(to_none)
                    local.zero_grad(to_none)
                loss.backward()
                for rank, count in enumerate(counts):
                    if index < count:
                        loss = local(batch(rank, index)).square().sum()
                        (loss / self.world_size).backward()
                for ours, expected in zip(model.parameters(), local.parameters()):
                    self.assertEqual(ours.grad, expected.grad)

    # While no rank has joined, a later backward takes no further collective.
    model, calls = DDP(local), []
    with model.join():
        for index in range(3):
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
                model(batch(self.rank, index)).sum().backward()
            calls.append(spy.call_count)
    self.assertEqual(calls, [calls[0]] * 3)
"""

CHANGE = Change(
    _MESSAGE,
    {DDP: _EDITS},
    on_gloo(
        "ddp_join_accumulation",
        _TEST,
        suite=DDP_SUITE,
        standard=("from copy import deepcopy", "from itertools import product", "from unittest import mock"),
    ),
)
