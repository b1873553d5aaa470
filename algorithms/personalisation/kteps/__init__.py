"""KTEPS."""
