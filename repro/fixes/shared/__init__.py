"""What several fixes need. ``ddp-repro bugs BUG --patch`` copies in the modules that a fix imports."""
