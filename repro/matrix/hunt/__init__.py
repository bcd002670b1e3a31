"""Looks for faults that nobody has reported: draws cells from all axes, and shrinks each failure to its trigger."""
