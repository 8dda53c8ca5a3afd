"""Storage tiers: the driver interface, the drivers, the stored formats, and one run's folder on a tier."""
