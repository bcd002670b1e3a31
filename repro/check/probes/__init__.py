"""What goes into the user's own processes. It needs only the standard library and their stack, on Python 3.8."""
