"""Executing runs, and recording them as they go."""
