"""Saving a run, loading it, and going on."""
