"""IFCA."""
