"""Reproduce, fix and bisect PyTorch DDP bugs.

Imports inside the package are relative: in a user's ranks it is loaded under another name,
because the user's own script may be called ``repro.py``.
"""

__version__ = "0.1.0"
