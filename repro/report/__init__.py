"""Terminal, JSON and HTML: pure functions of the results."""
