"""One module for each bug that has a diff, named after its id, with one ``CHANGE``."""
