"""The private names of torch that the code in a rank patches or reads, and the releases that have each.

torch may rename any of them in any release. ``tests/record/test_private_names.py`` fails if the source uses one that is
not listed here, or if the torch under test lacks one that it should have. In a user's ranks no test has run, so
``check`` uses ``read`` where a missing name would otherwise pass for a feature that is switched off.

Some names without an underscore are listed too: they belong to a private class, or are not documented.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Callable

OLDEST = (1, 11)  # the table says nothing about earlier releases


@dataclass(frozen=True)
class PrivateName:
    """``owner`` is the dotted path of a module or a class, or words for an object that only a running job has.

    The releases from ``since`` have it, up to but not including ``until``. Where the exact release is not known, the
    range is too narrow rather than too wide, as ``read`` would otherwise make a sound run inconclusive.
    """

    owner: str
    name: str
    since: tuple[int, int] = OLDEST
    until: tuple[int, int] | None = None

    def is_in(self, release: tuple[int, int]) -> bool:
        return self.since <= release and (self.until is None or release < self.until)


def _of(
    owner: str, names: str, since: tuple[int, int] = OLDEST, until: tuple[int, int] | None = None
) -> list[PrivateName]:
    return [PrivateName(owner, name, since, until) for name in names.split()]


NAMES = (
    # Tensors, modules and autograd
    *_of("torch", "_C _utils"),
    *_of("torch._C", "_get_tracing_state _set_cudnn_allow_tf32 DisableTorchFunction"),
    *_of("torch._C", "_current_autograd_node _current_graph_task_id _DisableTorchDispatch _functorch", since=(2, 0)),
    *_of("torch._C._functorch", "is_functorch_wrapped_tensor", since=(2, 0)),
    *_of("torch._C of a CUDA build", "_cuda_isInBadFork"),
    *_of("torch._utils", "_flatten_dense_tensors"),
    *_of("torch.utils", "_python_dispatch _pytree"),
    *_of("torch.utils", "_device _mode_utils", since=(2, 0)),
    *_of("torch.utils._device", "_device_constructors", since=(2, 0)),
    *_of("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack", since=(2, 0)),
    *_of("a tensor", "_backward_hooks _base _is_view _is_zerotensor _values _version"),
    *_of("a tensor", "_post_accumulate_grad_hooks", since=(2, 1)),
    *_of("torch.ops.aten", "_to_copy"),
    *_of("a module", "_apply _modules _parameters"),
    *_of("torch.nn.modules.batchnorm", "_BatchNorm"),
    *_of("torch.nn.modules.dropout", "_DropoutNd"),
    *_of("torch.autograd", "_engine_run_backward", since=(2, 3)),
    *_of("torch.autograd.Variable", "_execution_engine"),
    *_of("the node of a Function", "_forward_cls apply"),
    *_of("the node of a Function", "apply_boxed", since=(2, 13)),
    *_of("the node of a product", "_saved_other _saved_self"),
    *_of("the node of a sum", "_saved_self_sizes", until=(1, 13)),
    *_of("the node of a sum", "_saved_self_sym_sizes", since=(2, 0)),
    *_of("the node of a cross entropy", "_saved_reduction _saved_self _saved_total_weight"),
    # Checkpoints
    *_of("torch.utils.checkpoint", "CheckpointFunction"),
    *_of("torch.utils.checkpoint", "_checkpoint_without_reentrant", until=(2, 1)),
    *_of("torch.utils.checkpoint", "_checkpoint_without_reentrant_generator", since=(2, 1)),
    *_of("torch.utils.checkpoint", "_checkpoint_without_reentrant_generator_impl", since=(2, 14)),
    *_of("hooks on saved tensors", "pack_hook unpack_hook"),
    # The compilers
    *_of("torch", "_dynamo _inductor", since=(2, 0)),
    *_of("torch", "_disable_dynamo", since=(2, 1)),
    *_of("torch._C", "_dynamo", since=(2, 0)),
    *_of("torch._C._dynamo", "eval_frame", since=(2, 0)),
    *_of("torch._C._dynamo.eval_frame", "set_eval_frame", since=(2, 0)),
    *_of("torch._C._dynamo.eval_frame", "skip_code", since=(2, 0), until=(2, 7)),
    *_of("torch._C._dynamo.eval_frame", "set_code_exec_strategy _FrameAction _FrameExecStrategy", since=(2, 7)),
    *_of("torch._dynamo.output_graph.OutputGraph", "call_user_compiler", since=(2, 0)),
    *_of("a compiled module", "_orig_mod", since=(2, 0)),
    *_of("torch.jit", "_builtins"),
    *_of("torch.jit._builtins", "_register_builtin"),
    # Optimizers and schedules
    *_of("a gradient scaler that is enabled", "_per_optimizer_states", since=(2, 3)),
    *_of("torch.optim.lr_scheduler", "_LRScheduler"),
    *_of("a SequentialLR", "_milestones _schedulers"),
    *_of("a ChainedScheduler", "_schedulers"),
    # Data
    *_of("torch.utils.data", "_utils"),
    *_of("torch.utils.data._utils.fetch", "_MapDatasetFetcher"),
    *_of("torch.utils.data.dataloader", "_BaseDataLoaderIter"),
    *_of("a DataLoader", "_index_sampler _iterator"),
    *_of("the iterator of a DataLoader with workers", "_index_sampler _next_index _sampler_iter _workers"),
    *_of("the fetcher of a DataLoader", "collate_fn dataset fetch"),
    # Process groups
    *_of("torch.distributed", "_all_gather_base _broadcast_coalesced _DEFAULT_FIRST_BUCKET_BYTES _register_comm_hook"),
    *_of("torch.distributed", "_functional_collectives", since=(2, 1)),
    *_of("torch.distributed.distributed_c10d", "_get_default_store _new_process_group_helper _pg_group_ranks"),
    *_of("a process group", "_get_sequence_number_for_group"),
    # DDP
    *_of("torch.nn.parallel.distributed", "_DDPSink _get_default_group"),
    *_of("a model that has told DDP what to ignore", "_ddp_params_and_buffers_to_ignore"),
    *_of("a DDP wrapper", "_build_params_for_reducer _ddp_init_helper _get_ddp_logging_data _has_rebuilt_buckets"),
    *_of("a DDP wrapper", "_check_global_requires_backward_grad_sync _join_config _sync_final_model"),
    *_of("a DDP wrapper", "_match_all_reduce_for_bwd_pass _match_unused_params_allreduce"),
    *_of("a DDP wrapper", "_register_builtin_comm_hook _set_static_graph"),
    *_of("a DDP wrapper", "broadcast_buffers parameters_to_ignore require_backward_grad_sync static_graph"),
    *_of("a DDP wrapper", "num_iterations", until=(2, 1)),
    *_of("a DDP wrapper", "_lazy_init_ran _pre_forward", since=(2, 1)),
    *_of("a DDP wrapper", "_delay_all_reduce_all_params _delay_all_reduce_params", since=(2, 1)),
    *_of("a DDP wrapper", "_comm_hooks _use_python_reducer", since=(2, 3)),
    *_of("a DDP wrapper", "skip_all_reduce_unused_params", since=(2, 8)),
    *_of("a DDP wrapper with a static graph", "_static_graph_delay_allreduce_enqueued", since=(2, 1)),
    *_of("a DDP wrapper under Join", "_divide_by_initial_world_size"),
    *_of("DDP's logger", "_set_static_graph"),
    *_of("DDP's reducer", "_delay_all_reduce _get_local_used_map _get_zeros_like_grad_buckets"),
    *_of("DDP's reducer", "_run_comm_hook _set_static_graph"),
    *_of("DDP's reducer", "_autograd_hook", since=(2, 1)),
    # Join and ZeRO
    *_of("a Join", "_enable _join_hooks _joinables"),
    *_of("torch.distributed.optim.zero_redundancy_optimizer", "_ZeROJoinHook"),
    *_of("a ZeroRedundancyOptimizer", "_all_params _local_step _overlap_with_ddp _param_to_rank"),
    *_of("a ZeroRedundancyOptimizer", "_optimizer_step_pre_hooks", since=(2, 0)),
    # Pipelines
    *_of("torch.distributed.pipelining.stage", "_PipelineStageBase stage_backward_input", since=(2, 13)),
    *_of("torch.distributed.pipelining.stage._PipelineStageBase", "scale_grads", since=(2, 13)),
    *_of("torch.distributed.pipelining.PipelineStage", "_compute_outputs", since=(2, 13)),
    *_of("a schedule of one stage", "_has_backward _n_microbatches _stage", since=(2, 13)),
    *_of("a schedule of several stages", "_stages", since=(2, 13)),
    # FSDP1
    *_of("FSDP1's flat parameter", "_is_flat_param _is_padding_mask _numels_with_padding _params", since=(2, 1)),
    *_of("a parameter that FSDP1 has flattened", "_fsdp_flattened", since=(2, 1)),
    # FSDP2
    *_of("torch.distributed", "_composable _composable_state", since=(2, 0)),
    *_of("torch.distributed._composable_state", "_module_state_mapping", since=(2, 0)),
    *_of("torch.distributed.fsdp", "_fully_shard", since=(2, 6)),
    *_of("torch.distributed.fsdp._fully_shard", "_fsdp_param_group", since=(2, 6)),
    *_of("a DTensor", "_local_tensor", since=(2, 4)),
    *_of("an FSDP2 module", "_get_fsdp_state", since=(2, 4)),
    *_of("torch.distributed.fsdp._fully_shard._fsdp_param_group", "foreach_reduce", since=(2, 6)),
    *_of("FSDP2's state", "_fsdp_param_group", since=(2, 4)),
    *_of("FSDP2's state", "_fsdp_param_groups", since=(2, 12)),
    *_of("FSDP2's group of parameters", "_partial_reduce_output fsdp_params post_backward reduce_grads", since=(2, 4)),
    *_of("FSDP2's group of parameters", "reduce_scatter_unused_params", since=(2, 13)),
    *_of("FSDP2's record of a parameter", "_module_info _unsharded_param is_dtensor mesh_info", since=(2, 4)),
    *_of("FSDP2's record of a parameter", "padded_sharded_param_size unsharded_param", since=(2, 4)),
    *_of("FSDP2's record of a parameter", "mp_policy sharded_param unsharded_accumulated_grad", since=(2, 4)),
)

_ABSENT = object()
_listeners: list[Callable[[str, Exception], None]] = []


def release() -> tuple[int, int]:
    """Of the torch in this process."""
    import torch

    major, minor = re.findall(r"\d+", str(torch.__version__))[:2]
    return int(major), int(minor)


def read(owner: Any, name: str, default: Any = None) -> Any:
    """Like ``getattr`` with a default, but the listeners are told if this release should have the name."""
    value = getattr(owner, name, _ABSENT)
    if value is not _ABSENT:
        return value
    if any(listed.name == name and listed.is_in(release()) for listed in NAMES):
        for listener in _listeners:
            listener(f"torch's {name}", AttributeError("this release has renamed or dropped it"))
    return default


def on_missing(listener: Callable[[str, Exception], None]) -> None:
    """Call ``listener(subject, error)`` whenever ``read`` misses a name from now on."""
    _listeners.append(listener)
