# For each bug that has a diff, cells that it strikes and that no other bug does.
suites:
  static-graph-accumulation: # test_proof.py adds those of core
    static_graph: true
    accumulate_grad_batches: 2
    workload: [shared_block, unused_branch, bert]
    framework: [lightning, torch, fabric, accelerate]
    checkpointing: [none, reentrant]
    buckets: many
    world_size: 3

  compile-small-bucket:
    framework: [torch, lightning]
    compile: ddp_optimizer
    buckets: many
    accumulate_grad_batches: [1, 2]

  python-reducer-hook:
    framework: [torch, lightning]
    compile: python_reducer
    comm_hook: allreduce
    accumulate_grad_batches: [1, 2]

  python-reducer-unwaited-hook:
    framework: torch
    compile: python_reducer
    comm_hook: fp16_compress
    accumulate_grad_batches: [1, 2]

  fsdp2-mixed-dtype:
    framework: torch
    strategy: fsdp2
    sharded_units: model
    precision: bf16-mixed
    accumulate_grad_batches: 2
    workload: branch_by_micro_batch
    reduce_scatter_unused_params: [false, true]

  fsdp2-never-gathered:
    framework: torch
    strategy: fsdp2
    precision: bf16-mixed
    accumulate_grad_batches: [2, 3]
    workload: [unused_branch, branch_by_micro_batch]

  hsdp-skipped-unit:
    framework: torch
    strategy: hsdp
    world_size: 4
    workload: branch_by_micro_batch
    sharded_units: [layer, model]
    accumulate_grad_batches: [2, 3]
    precision: [32-true, bf16-mixed]

  join-accumulation: # its diff leaves the cells with a comm hook as they are, and says so
    framework: torch
    uneven_inputs: join
    accumulate_grad_batches: [2, 3]
    optimization: manual
    workload: [mlp, sparse_embedding]
    gradient_as_bucket_view: [false, true]
    buckets: many
    world_size: 3

  join-static-graph-search:
    framework: torch
    uneven_inputs: [join, join_active]
    static_graph: true
    find_unused_parameters: true
    workload: [mlp, unused_branch]

  join-unused-zero-gradient: # its diff leaves the cells with static_graph as they are, and says so
    framework: torch
    uneven_inputs: [join, join_active]
    find_unused_parameters: true
    workload: [branch_by_rank, branch_by_micro_batch]
    buckets: [one, many]

  pipeline-divides-again:
    framework: torch
    pipeline: [gpipe, interleaved_1f1b, zbv]
    workload: [mlp, tied]
    accumulate_grad_batches: [1, 3]
    exclude:
      - {workload: mlp, accumulate_grad_batches: 1}
      - {pipeline: gpipe, accumulate_grad_batches: 1}

  pipeline-ddp-assert:
    framework: torch
    pipeline: [gpipe, interleaved_1f1b]
    world_size: 4
    buckets: [one, many]

  zero-bubble-ddp-unsynced: # the search keeps pipeline-ddp-assert away
    framework: torch
    pipeline: [interleaved_zero_bubble, zbv]
    world_size: 4
    find_unused_parameters: true
    workload: [mlp, unused_branch]

  zero-bubble-loses-gradients:
    framework: torch
    pipeline: [interleaved_zero_bubble, zbv]
    world_size: 4
    strategy: fsdp2
    workload: [mlp, shared_block]
