"""The recorder that the matrix and ``check`` share. It runs inside ranks, on Python 3.8 and up."""
