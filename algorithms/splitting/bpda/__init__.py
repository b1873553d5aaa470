"""BPDA."""
