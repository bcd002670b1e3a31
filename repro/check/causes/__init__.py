"""Given a broken invariant: which catalogue entry, and which line. A cause never decides a verdict."""
