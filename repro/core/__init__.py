"""The data that every other part passes around, and how two traces are compared. Ranks import it too."""
