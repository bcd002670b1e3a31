"""Activation checkpointing. Saved files are under ``resume``."""
