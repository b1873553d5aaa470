"""FairFed."""
