"""The main job: suites of cells, and the experiment that predicts, runs, compares, fixes and explains each.

``training`` runs inside ranks, perhaps on another stack, so this file imports nothing.
"""
