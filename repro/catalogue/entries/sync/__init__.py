"""Gradients, weights and decisions that a script fails to keep alike on its ranks."""
