"""Things that act: saving, moving, restoring."""
