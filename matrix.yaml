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
