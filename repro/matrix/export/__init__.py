"""Writes a cell as a standalone script, fit for an upstream issue."""
