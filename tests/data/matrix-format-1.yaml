suites:
  saved:
    framework: torch
    static_graph: [false, true]
    accumulate_grad_batches: [1, 2]
    precision: [32-true, bf16-mixed]
