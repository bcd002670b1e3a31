"""``torch.compile``, and DDP's Python reducer, which it uses."""
