"""What runs inside a rank. It needs only the standard library and the stack under test, on Python 3.8 and up."""
