"""Methods that search for an architecture while they train."""
