"""Keeps a job away from the user's files and servers, and ends all of it with ``check``. See docs/sandbox.md.

``launcher`` starts the ``supervisor``, a process above the job. For files it sets up one of two ``levels``: an
``overlay``, or else ``landlock`` with a ``copy_on_write`` layer. Through ``seccomp`` the kernel then holds the job's
system calls until ``files``, ``network`` or ``signals`` has answered them.
"""
