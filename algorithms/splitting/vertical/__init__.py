"""Vertical federated learning."""
