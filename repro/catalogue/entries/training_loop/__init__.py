"""Faults of a training loop that are not about syncing. One process has most of them too."""
