"""Tasks from Flax modules."""
