"""Methods for classes that arrive over time."""
