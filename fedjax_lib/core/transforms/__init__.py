"""Changes that apply to any method."""
