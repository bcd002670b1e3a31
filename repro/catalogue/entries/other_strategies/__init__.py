"""Tensor parallelism and DeepSpeed."""
