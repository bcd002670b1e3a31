"""Ranks that call different collectives, or different numbers of them."""
