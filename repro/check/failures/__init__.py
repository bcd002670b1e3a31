"""Crashes and hangs: how the job ended, through which rank, and whether the sandbox is to blame instead."""
