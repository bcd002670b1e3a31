"""Watches the first steps of a user's own script. docs/check-method.md describes the method.

Empty on purpose: the user's ranks import ``probes`` through this package, perhaps on Python 3.8.
"""
