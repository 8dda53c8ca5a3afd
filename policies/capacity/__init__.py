"""Sizes the tiers that a policy needs, by arithmetic and by simulation."""
