"""Vertical reinforcement learning."""
