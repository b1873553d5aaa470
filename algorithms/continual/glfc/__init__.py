"""GLFC."""
