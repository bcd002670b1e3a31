# A suite is the product of its axes. docs/matrix.md lists the axes and their values.
suites:
  core:
    static_graph: [false, true]
    accumulate_grad_batches: [1, 2, 3]
    checkpointing: [none, reentrant, non_reentrant]
    optimization: [automatic, manual, manual_no_sync]
    find_unused_parameters: [false, true]
    precision: [32-true, bf16-mixed, 16-mixed]
