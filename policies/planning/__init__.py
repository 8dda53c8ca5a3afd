"""Decides which copies to make, keep and delete, and in what order."""
