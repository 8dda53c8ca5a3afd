"""The pool of host memory in which snapshots are staged."""
