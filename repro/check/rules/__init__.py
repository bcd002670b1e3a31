"""One pure rule for each kind of fault. ``rulebook`` finds them by listing this folder."""
