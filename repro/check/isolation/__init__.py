"""Keeps a job away from the user's files, and ends all of it when ``check`` ends. docs/check.md gives the promise.

``launcher`` starts the ``warden``, a process above the job. That sets up what the kernel offers: an ``overlay``, or
else the ``interception`` of system calls, with ``landlock`` under either. Failing those, ``inside/redirect.py``
patches Python.
"""
