"""Faults that one process has too, so that no comparison between ranks shows them."""
