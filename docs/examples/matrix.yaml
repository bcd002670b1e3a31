suites:
  my_bert:
    workload: my_bert:factory
    static_graph: true
    accumulate_grad_batches: [1, 2]
    checkpointing: reentrant
