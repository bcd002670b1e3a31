"""What several rules ask of the evidence. A function under ``@derived`` is computed once for a run."""
