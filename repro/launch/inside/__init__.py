"""The fork server and the body of a rank. They need only the standard library and torch, on Python 3.8 and up."""
