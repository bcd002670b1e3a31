"""A resume continues: after a load, the state and the samples are those that followed the save.

``continuation`` compares the two launches of ``check-resume``, with one module for each kind of thing that can be lost.
``within_a_launch`` holds the rules of ``check``, for a script that saves and loads by itself.
"""
