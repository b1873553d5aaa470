"""Experiments from a config: the command line, run folders, checkpoints and reports."""
