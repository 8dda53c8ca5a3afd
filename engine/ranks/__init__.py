"""What the ranks of one job do together. Nothing here uses the training group, or imports torch."""
