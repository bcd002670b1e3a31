"""What is computed from the records of all ranks, once for a run. Invariants judge it, and causes explain it."""
