"""k-FED."""
