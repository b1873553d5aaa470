"""Digital twins."""
