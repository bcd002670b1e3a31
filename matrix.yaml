# A suite is the product of its axes. docs/matrix.md lists the axes and their values.
suites:
  core:
    static_graph: [false, true]
    accumulate_grad_batches: [1, 2, 3]
    checkpointing: [none, reentrant, non_reentrant]
    optimization: [automatic, manual, manual_no_sync]
    find_unused_parameters: [false, true]
    precision: [32-true, bf16-mixed, 16-mixed]

  workloads:
    workload: [shared_block, unused_branch, bert, gan_detach, gan_toggle, two_losses]
    framework: [lightning, torch]
    static_graph: [false, true]
    accumulate_grad_batches: 2
    checkpointing: [none, reentrant]
    optimization: [automatic, manual_no_sync]
    find_unused_parameters: [false, true]
    world_size: [2, 4]
    buckets: [one, many]
    exclude:
      # Two backwards a step need manual optimization, and core covers it for the rest.
      - {workload: [gan_detach, gan_toggle, two_losses], optimization: automatic}
      - {workload: [shared_block, unused_branch, bert], optimization: manual_no_sync}
      # Many buckets and four ranks are tried together.
      - {world_size: 2, buckets: many}
      - {world_size: 4, buckets: one}

  frameworks:
    workload: bert
    framework: [lightning, torch, fabric, accelerate, hf_trainer]
    static_graph: [false, true]
    accumulate_grad_batches: [1, 2]
    checkpointing: [none, reentrant, non_reentrant]
    optimization: [automatic, manual]
    precision: [32-true, bf16-mixed, 16-mixed]
    exclude:
      - {optimization: manual, accumulate_grad_batches: 1}
      - {optimization: manual, checkpointing: [reentrant, non_reentrant]}

  join:
    framework: torch
    uneven_inputs: [join, join_active]
    optimizer: [local, zero]
    comm_hook: [none, allreduce, fp16_compress]
    accumulate_grad_batches: [1, 2]
    optimization: [automatic, manual]
    workload: [mlp, unused_branch, branch_by_rank]
    find_unused_parameters: [false, true]
    world_size: [2, 3]
    exclude:
      - {optimization: manual, accumulate_grad_batches: 1}
      # The search is on where a model needs it.
      - {workload: mlp, find_unused_parameters: true}
      - {workload: [unused_branch, branch_by_rank], find_unused_parameters: false}
      - {workload: [unused_branch, branch_by_rank], comm_hook: [allreduce, fp16_compress]}
      - {workload: [unused_branch, branch_by_rank], world_size: 3}
      - {comm_hook: fp16_compress, world_size: 3}

  sharded:
    framework: torch
    strategy: [fsdp2, hsdp]
    world_size: [2, 4]
    workload: [mlp, tied, unused_branch, branch_by_rank, branch_by_micro_batch]
    sharded_units: [layer, model]
    reduce_scatter_unused_params: [false, true]
    accumulate_grad_batches: [1, 2]
    precision: [32-true, bf16-mixed]
    exclude:
      - {strategy: fsdp2, world_size: 4}
      - {strategy: hsdp, world_size: 2}
      # bf16 and HSDP differ from the rest only in how they accumulate.
      - {accumulate_grad_batches: 1, precision: bf16-mixed}
      - {accumulate_grad_batches: 1, strategy: hsdp}
      - {strategy: hsdp, precision: bf16-mixed}
      - {reduce_scatter_unused_params: true, workload: [mlp, tied]}
      - {reduce_scatter_unused_params: true, precision: bf16-mixed}

  compiled:
    framework: [torch, lightning]
    compile: [ddp_optimizer, python_reducer]
    workload: [mlp, branch_by_micro_batch]
    find_unused_parameters: [false, true]
    accumulate_grad_batches: [1, 2]
    comm_hook: [none, allreduce]
    buckets: [one, many]
    exclude:
      - {workload: mlp, find_unused_parameters: true}
      - {workload: branch_by_micro_batch, find_unused_parameters: false}
      - {workload: branch_by_micro_batch, comm_hook: allreduce}
      - {compile: python_reducer, buckets: many}
      - {framework: lightning, accumulate_grad_batches: 1}

  options:
    framework: [torch, lightning]
    workload: [tied, sparse_embedding, branch_by_rank, branch_by_micro_batch]
    find_unused_parameters: true
    accumulate_grad_batches: 2
    buckets: many
    gradient_as_bucket_view: [false, true]
    skip_all_reduce_unused_params: [false, true]
    optimizer: [local, zero]
    comm_hook: [none, allreduce, fp16_compress]
    exclude:
      - {framework: lightning, comm_hook: allreduce}
      - {workload: sparse_embedding, comm_hook: fp16_compress}

  pipelines:
    framework: torch
    pipeline: [gpipe, 1f1b, interleaved_1f1b, interleaved_zero_bubble, zbv]
    world_size: [2, 4]
    strategy: [ddp, fsdp2]
    sharded_units: [layer, model]
    workload: [mlp, tied, shared_block, frozen_input]
    accumulate_grad_batches: [1, 2]
    checkpointing: [none, non_reentrant]
    find_unused_parameters: [false, true]
    exclude:
      # On two ranks a pipeline runs alone. On four, DDP or FSDP2 joins two of them.
      - {world_size: 2, strategy: fsdp2}
      - {world_size: 2, find_unused_parameters: true}
      - {strategy: ddp, sharded_units: model}
      - {strategy: fsdp2, find_unused_parameters: true}
      # The other models and checkpointing are tried alone.
      - {world_size: 4, workload: [tied, shared_block, frozen_input]}
      - {world_size: 4, checkpointing: non_reentrant}
      - {workload: [mlp, tied, frozen_input], checkpointing: non_reentrant}
      - {workload: [shared_block, frozen_input], accumulate_grad_batches: 2}
      - {find_unused_parameters: true, accumulate_grad_batches: 2}
      - {sharded_units: model, accumulate_grad_batches: 2}

  resume:
    framework: [torch, lightning, fabric, accelerate, hf_trainer]
    resume: [mid_epoch, epoch_end, last_batch]
    loader: [plain, stateful, iterable, by_length]
    shuffle: [false, true]
    workers: [0, 1]
    saving: [usual, dcp]
    strategy: [ddp, fsdp2]
    comm_hook: [none, power_sgd]
    exclude:
      # What a framework cannot express.
      - {framework: [torch, lightning, fabric, accelerate], loader: [iterable, by_length]}
      - {framework: [lightning, fabric, accelerate, hf_trainer], saving: dcp}
      - {framework: [lightning, fabric, accelerate, hf_trainer], strategy: fsdp2}
      - {framework: hf_trainer, loader: stateful}
      - {framework: hf_trainer, comm_hook: power_sgd}
      - {loader: [iterable, by_length], shuffle: true}
      - {strategy: fsdp2, comm_hook: power_sgd}
      # Workers matter for when an order is drawn.
      - {workers: 1, shuffle: false}
      # What is saved has nothing to do with the loader, so it is tried with the plainest.
      - {saving: dcp, loader: stateful}
      - {saving: dcp, shuffle: true}
      - {strategy: fsdp2, loader: stateful}
      - {strategy: fsdp2, shuffle: true}
      - {comm_hook: power_sgd, loader: stateful}
      - {comm_hook: power_sgd, shuffle: true}
      - {comm_hook: power_sgd, resume: last_batch}
      - {saving: dcp, resume: last_batch}
      - {strategy: fsdp2, resume: last_batch}
