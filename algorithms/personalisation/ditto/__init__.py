"""Ditto."""
