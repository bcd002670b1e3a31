"""The probes of saving and loading. ``watcher`` joins them for ``check-resume``, and ``reloads`` for ``check``."""
