"""Datasets, samplers and random numbers."""
