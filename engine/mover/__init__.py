"""The background process that copies and deletes checkpoints, with its client and protocol."""
