"""One file a bug, each with one ``BUG``. The catalogue finds them by listing this folder."""
