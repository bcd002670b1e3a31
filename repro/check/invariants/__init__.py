"""The properties that all correct training has, whatever its strategy. One that is broken is a mismatch."""
