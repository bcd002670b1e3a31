"""Autocast and the gradient scaler."""
