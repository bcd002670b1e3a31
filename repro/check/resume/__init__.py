"""``check-resume``: its two launches, the choice of a checkpoint, and its verdict. See docs/check-resume.md."""
