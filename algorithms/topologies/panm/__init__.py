"""PANM."""
