"""NCCL and the network between the ranks."""
