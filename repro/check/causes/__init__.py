"""Given a broken invariant: which catalogue entry, and which line. One with no known cause is still a finding."""
