"""What the larger reports show, as tables and as JSON."""
