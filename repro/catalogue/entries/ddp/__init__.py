"""DDP itself and its options."""
