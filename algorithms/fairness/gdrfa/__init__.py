"""G-DRFA."""
